"""Real coding agents from npm, on loopback, with the settings of docs/clients.md and their reporting turned off.

The model is scripted, so that each agent's whole loop runs: a call, the tool, its result, the answer.
"""

import os
import subprocess

import pytest
from serving import scripted
from sources import llama_template
from tools import CACHE, run

pytestmark = pytest.mark.slow
AGENTS = CACHE / "agents"
QUESTION = "What does notes.txt say?"
NOTES = "the eagle lands at noon"
ANSWER = "It names a time."


def call(name, key, value):
    function = f"<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>"
    return f"Let me look.\n\n<tool_call>\n{function}\n</tool_call>"


@pytest.fixture
def work(twin, tmp_path):
    """Has an agent answer the question in an empty home, and gives the server that it used."""
    if not (AGENTS / "node_modules").exists():
        run("npm", "install", "--prefix", AGENTS, "@anthropic-ai/claude-code", "@openai/codex")
    model = twin("--set", "vocab=151936", "--template", llama_template("Qwen3-Coder"))
    (tmp_path / "notes.txt").write_text(NOTES)

    def work(tool_call, configure):
        with scripted(model, [(QUESTION, tool_call), (NOTES, ANSWER)]) as server:
            (program, *options), variables = configure(server.url)
            for _ in range(2):
                before = [server.metric(name) for name in ("prompt_tokens_total", "prefilled_tokens_total")]
                done = subprocess.run(
                    [AGENTS / "node_modules" / ".bin" / program, *options, QUESTION],
                    env={"PATH": os.environ["PATH"], "HOME": str(tmp_path), **variables},
                    cwd=tmp_path,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    timeout=120,
                )
                assert done.stdout.strip().endswith(ANSWER), done.stdout + done.stderr + server.log.read_text()
            sent, read = (
                server.metric("prompt_tokens_total") - before[0],
                server.metric("prefilled_tokens_total") - before[1],
            )
            print(f"{program}: its second session sent {sent:.0f} prompt tokens, of which {read:.0f} were read")
            assert read < sent / 10
            assert b'status="4' not in server.open("/metrics").read()

    return work


def test_claude_code(work, tmp_path):
    def configure(url):
        variables = {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": "none",
            "ANTHROPIC_MODEL": "local",
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": "local",
            "API_TIMEOUT_MS": "3600000",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_ERROR_REPORTING": "1",
            "DISABLE_AUTOUPDATER": "1",
        }
        return ["claude", "--print"], variables

    work(call("Read", "file_path", tmp_path / "notes.txt"), configure)


def test_codex(work, tmp_path):
    def configure(url):
        (tmp_path / ".codex").mkdir()
        (tmp_path / ".codex" / "config.toml").write_text(f"""
            model = "local"
            model_provider = "redlite"
            model_context_window = 131072
            features.daemon_auto_start = false
            features.daemon_updates = false
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            otel.metrics_exporter = "none"
            features.plugins = false
            features.apps = false
            [model_providers.redlite]
            name = "Red Lite"
            base_url = "{url}/v1"
            wire_api = "responses"
        """)
        return ["codex", "exec", "--skip-git-repo-check"], {}

    work(call("exec_command", "cmd", "cat notes.txt"), configure)
