"""Many mixed requests from many clients: no wrong answer, no crash, flat memory."""

import random
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import CHAT, events, serve, user, wait_for

MIB = 1 << 20
# A small difference in the logits needs this many draws to show in the text.
TOKENS = 64
TOOL = {"name": "rate", "parameters": {"properties": {"stars": {"enum": [1, 2, 3]}}, "required": ["stars"]}}
MALFORMED = [b"{", b"\xff", b"[" * 9999, {"messages": []}, {"messages": [user("a")], "top_p": 7}]
PATHS = [CHAT, "/v1/messages", "/v1/responses"]


def text_of(value):
    """All that a model wrote in a response or an event of any of the APIs."""
    if isinstance(value, list):
        return "".join(map(text_of, value))
    if isinstance(value, dict):
        keys = ["choices", "message", "delta", "output", "content", "text", "tool_calls", "function", "arguments"]
        return text_of([value.get(key) for key in keys])
    return value or ""


def answer(server, path, body):
    body = body | {"input": body["messages"], "temperature": 0, "enable_thinking": False}
    if not body.get("stream"):
        return text_of(server.json(path, body))
    with server.open(path, body) as response:
        return text_of([event for event in events(response) if "delta" in event.get("type", "delta")])


def soak(server, bodies, count):
    """Gives the resident memory after each quarter of the requests."""
    truths = [answer(server, CHAT, body | {"cache_prompt": False}) for body in bodies]
    assert len(set(truths)) > len(bodies) / 2
    assert server.metric("generated_tokens_total") >= TOKENS * sum("tools" not in body for body in bodies)
    for _ in range(2):
        assert [answer(server, CHAT, body) for body in bodies] == truths, "alone, from the prefix cache"
    assert server.metric("prefix_cached_tokens_total") > 0

    def client(number):
        chance = random.Random(number)
        index = chance.randrange(len(bodies))
        path = CHAT if "tools" in bodies[index] else chance.choice(PATHS)
        if number % 20 == 0:
            with pytest.raises(urllib.error.HTTPError, match="400"):
                server.open(CHAT, chance.choice(MALFORMED))
        elif number % 20 == 10:
            endless = {"messages": bodies[index]["messages"], "stream": True, "ignore_eos": True}
            with server.open(CHAT, endless) as response:
                for _ in range(chance.randrange(6)):
                    response.readline()
        else:
            assert answer(server, path, bodies[index] | {"stream": chance.random() < 0.5}) == truths[index], path

    resident = []
    with ThreadPoolExecutor(32) as clients:
        for quarter in range(4):
            list(clients.map(client, range(quarter * count // 4, (quarter + 1) * count // 4)))
            resident.append(server.memory("VmRSS"))
    wait_for("an idle server", lambda: server.metric("requests_running") + server.metric("requests_waiting") == 0)
    print("resident MiB", [size // MIB for size in resident], "peak", server.memory("VmHWM") // MIB)
    assert server.metric("requests_failed_total") == 0
    assert server.metric("requests_cancelled_total") >= count / 20
    assert min(server.metric(name) for name in ["expert_cache_evictions_total", "prefix_cached_tokens_total"]) > 0
    return resident


def test_a_tiny_twin_whose_experts_do_not_fit(twin):
    chance, bodies = random.Random(1), []
    for number in range(30):
        turns = [
            user(" ".join(map(str, chance.sample(range(999), chance.randint(1, 12))))) for _ in range(1 + number % 3)
        ]
        body = {
            "messages": [{"role": "system", "content": f"Rule {number % 5}. " * 20}, *turns],
            "max_tokens": chance.randint(TOKENS, TOKENS + 16),
            "ignore_eos": True,
        }
        forced = {
            "tools": [{"type": "function", "function": TOOL}],
            "tool_choice": "required",
            "parallel_tool_calls": False,
        }
        bodies.append(body | (forced | {"max_tokens": 99, "ignore_eos": False} if number % 20 == 0 else {}))
    budget = 176 * MIB
    with serve(twin(), "--cache-mib", 1, "--memory", f"{budget}B") as server:
        resident = soak(server, bodies, 280)
        assert resident[-1] <= resident[1] + 8 * MIB and server.memory("VmHWM") <= budget
        assert server.metric("prefix_evictions_total") > 0


@pytest.mark.slow
def test_granite_in_less_memory_than_its_file(granite):
    countries = ["France", "Japan", "Italy", "Spain", "Egypt", "Germany", "Russia", "Greece", "Cuba", "Peru"]
    system = {"role": "system", "content": "You are a patient teacher of geography. Answer in full sentences. " * 8}
    questions = [user(f"What is the capital of {name}, and what is it known for?") for name in countries]
    bodies = [{"messages": [system, question], "max_tokens": TOKENS, "ignore_eos": True} for question in questions]
    with serve(granite, "--memory", "1GiB") as server:
        assert "Paris" in answer(server, CHAT, bodies[0])
        resident = soak(server, bodies, 100)
        assert resident[-1] <= resident[1] + 32 * MIB and server.memory("VmHWM") <= 1024 * MIB
