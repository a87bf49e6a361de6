"""A process that is killed, a disk that is full and a model file that changes, with the real binary."""

import json
import math
import os
import shutil
import struct
import subprocess
import urllib.error

import pytest
from hub import REPOSITORY, hub_of
from reference import make_twin
from serving import CHAT, events, serve, user, wait_for
from tools import REDLITE, attempt, redlite_json, run

# A limit on a file's size stands in for a full disk, which only root could make. It is in blocks of 512 bytes.
CRAMPED = ["sh", "-c", 'ulimit -f 64; exec "$@"', "sh"]


def kill_when(holds, *arguments, env=None):
    words = [str(word) for word in [REDLITE, *arguments]]
    with subprocess.Popen(words, env=os.environ | (env or {}), stdin=subprocess.DEVNULL) as process:
        while not holds() and process.poll() is None:
            pass
        process.kill()


def refusal(done):
    assert done.returncode == 1 and done.stderr.count("error: ") == 1, done.stderr
    return done.stderr.splitlines()[-1]


def sizes(folder, pattern):
    return [path.stat().st_size for path in folder.rglob(pattern)]


def test_a_download_that_is_killed_or_finds_no_room_resumes(tmp_path, twin):
    data = twin().read_bytes()
    with hub_of({"model-Q4_K_M.gguf": data}, tmp_path) as hub:
        assert "model-Q4_K_M" in refusal(attempt(*CRAMPED, REDLITE, "pull", REPOSITORY, env=hub.environment))
        hub.flowing.clear()
        kill_when(lambda: sizes(tmp_path, "*.part") == [len(data) // 2], "pull", REPOSITORY, env=hub.environment)
        assert not sizes(tmp_path, "*.gguf") and "unfinished" in run(REDLITE, "list", env=hub.environment)
        refusal(attempt(REDLITE, "audit", REPOSITORY, env=hub.environment | {"HF_HUB_OFFLINE": "1"}))
        hub.flowing.set()
        run(REDLITE, "run", REPOSITORY, "Hello", "--max-tokens", 1, env=hub.environment)
        assert hub.starts == [0, 64 * 512, len(data) // 2]
        assert [path.read_bytes() == data for path in tmp_path.rglob("*.gguf*")] == [True]


@pytest.fixture
def checkpoint(tmp_path):
    """It has 200 MB of experts, all zeros, which take long enough to convert and no room until then."""
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    make_twin(folder, "--part", "checkpoint")
    config, [weights] = json.loads((folder / "config.json").read_text()), folder.glob("*.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 32 * 32, "num_local_experts": 512}))
    stored = weights.read_bytes()
    tensors, end = json.loads(stored[8 : 8 + struct.unpack_from("<Q", stored)[0]]), 0
    tensors.pop("__metadata__", None)
    for name, tensor in tensors.items():
        shapes = {"router": [512, 64], "input_linear": [512, 2048, 64], "output_linear": [512, 64, 1024]}
        tensor["shape"] = next((shape for role, shape in shapes.items() if f".{role}." in name), tensor["shape"])
        tensor["data_offsets"] = [end, end := end + 2 * math.prod(tensor["shape"])]
    header = json.dumps(tensors).encode()
    weights.write_bytes(struct.pack("<Q", len(header)) + header)
    os.truncate(weights, 8 + len(header) + end)
    with weights.open("r+b") as file:
        for start, stop in (tensor["data_offsets"] for name, tensor in tensors.items() if "norm" in name):
            file.seek(8 + len(header) + start)
            file.write(b"\x81\x3f" * ((stop - start) // 2))
    return folder


def test_a_conversion_that_is_killed_or_finds_no_room_leaves_the_old_file(tmp_path, checkpoint):
    out = tmp_path / "out.gguf"
    out.write_bytes(b"GGUF of old")
    assert "out.gguf: cannot be written" in refusal(attempt(*CRAMPED, REDLITE, "convert", checkpoint, out))
    assert not sizes(tmp_path, "*.part")
    kill_when(lambda: sum(sizes(tmp_path, "*.part")) > 1 << 20, "convert", checkpoint, out)
    assert out.read_bytes() == b"GGUF of old"
    assert "truncated" in refusal(attempt(REDLITE, "audit", tmp_path / "out.gguf.part"))
    run(REDLITE, "convert", checkpoint, out)
    assert redlite_json("audit", out)["layers"] == 1 and not sizes(tmp_path, "*.part")
    out.unlink()


@pytest.mark.parametrize("files", [1, 5, 12])
def test_state_that_was_being_written_at_a_kill_changes_no_answer(tmp_path, twin, files):
    ask = ["run", twin(), "0123456789" * 200, "--exact", "--temperature", 0, "--max-tokens", 8]
    folder = tmp_path / "redlite-state-1"
    kill_when(lambda: folder.exists() and len(os.listdir(folder)) >= files, *ask, "--state-dir", tmp_path)
    truth = redlite_json(*ask)["tokens"]
    for _ in range(2):
        done = attempt(REDLITE, *ask, "--state-dir", tmp_path, "--json")
        answer = json.loads(done.stdout)
        assert answer["tokens"] == truth and "warning" not in done.stderr
    assert answer["cached_tokens"] > 1900


def test_results_that_find_no_room_are_an_error(tmp_path, twin):
    (tmp_path / "ids").write_text("1 2 3")
    logits = attempt(REDLITE, "logits", twin(), "--ids", tmp_path / "ids", "--out", "/dev/full")
    assert "No space left" in refusal(logits)
    for command in [["run", twin(), "Hello", "--max-tokens", 9], ["audit", twin()], ["completions", "bash"]]:
        line = refusal(attempt("sh", "-c", 'exec "$@" >/dev/full', "sh", REDLITE, *command))
        assert "No space left" in line and "standard output" in line


def test_a_half_copied_file_is_refused(tmp_path, twin):
    data, model = twin().read_bytes(), tmp_path / "model.gguf"
    model.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    for command in [["run", model, "Hello"], ["audit", model], ["plan", model], ["tokenize", model]]:
        assert "model.gguf: is incomplete" in refusal(attempt(REDLITE, *command))


@pytest.mark.parametrize("change", ["cut", "overwritten"])
def test_a_server_outlives_a_model_file_that_changes_mid_answer(tmp_path, twin, change):
    model, other = shutil.copy(twin(), tmp_path / "model.gguf"), twin("--seed", 2)
    short = {"messages": [user("Hello")], "temperature": 0, "max_tokens": 8}
    with serve(model, "--cache-mib", 1) as server:
        truth = server.json(CHAT, short)["choices"]
        with server.open(CHAT, {"messages": [user("Go on")], "ignore_eos": True, "stream": True}) as response:
            stream = events(response)
            wait_for("some text", lambda: next(stream)["choices"][0]["delta"].get("content"))
            if change == "cut":
                os.truncate(model, 1 << 20)
            else:
                shutil.copy(other, model)
            assert "model.gguf: was overwritten or truncated" in list(stream)[-1]["error"]["message"]
        for request in [(CHAT, short), ("/health",)]:
            with pytest.raises(urllib.error.HTTPError, match="503"):
                server.open(*request)
        shutil.copy(twin(), model)
        assert server.json(CHAT, short)["choices"] == truth
        server.open("/health").close()
