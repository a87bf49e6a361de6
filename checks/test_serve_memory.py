"""Bodies, replies and connections stay within the memory that the server keeps for them."""

import contextlib
import http.client
import json
import resource
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import CHAT, serve, started, user
from tools import REDLITE

MIB = 1 << 20
RESERVED = 112 * MIB
LARGE, SMALL = 8 * MIB - 4096, 250_000
FIELDS = 1500
MESSAGES, RESPONSES, COMPLETIONS = "/v1/messages", "/v1/responses", "/v1/completions"


def costly(size):
    """Bodies of about this many bytes, by name."""
    values, objects = min(size // 12, 100_000), min(size // 40, 5_000)
    hello = [user("Hello")]
    noise = "\x7f" * size  # a token for each byte
    keys = {f"{key:x}": 0 for key in range(values)}

    def tool(schema):
        return [{"type": "function", "function": {"name": "f", "parameters": schema}}]

    def form(count):
        fields = {f"field {number}": {"type": "string"} for number in range(count)}
        return {"type": "json_schema", "schema": {"type": "object", "properties": fields, "required": list(fields)}}

    def call(arguments):
        calls = [{"id": "1", "function": {"name": "f", "arguments": arguments}}]
        return [*hello, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "ok"}]

    return {
        "text": (CHAT, {"messages": [user(noise)]}),
        "system": (MESSAGES, {"system": noise, "messages": hello}),
        "special tokens": (CHAT, {"messages": [user("<|im_end|>" * (size // 10))]}),
        "counted": (MESSAGES + "/count_tokens", {"messages": [user(noise)]}),
        "shown": ("/apply-template", {"messages": [user(noise)]}),
        "raw": (COMPLETIONS, {"prompt": noise, "echo": True}),
        "response": (RESPONSES, {"input": noise}),
        "instructions": (RESPONSES, {"input": "Hello", "instructions": noise}),
        "messages": (CHAT, {"messages": [user("a" * (size // objects - 32))] * objects}),
        "ids": (COMPLETIONS, {"prompt": [1] * min(size // 2, 400_000)}),
        "tool's text": (CHAT, {"messages": hello, "tools": tool({"description": noise})}),
        "tool's keys": (CHAT, {"messages": hello, "tools": tool({"properties": keys})}),
        "tool's lists": (CHAT, {"messages": hello, "tools": tool({"enum": [[0]] * (values // 2)})}),
        "arguments": (CHAT, {"messages": call(json.dumps(keys, separators=",:"))}),
        "spaced arguments": (
            CHAT,
            {"messages": call(" " + json.dumps({"a": [0] * (size // 2 - 200)}, separators=",:"))},
        ),
        "variables": (CHAT, {"messages": hello, "chat_template_kwargs": keys}),
        "schema": (CHAT, {"messages": hello, "response_format": {"type": "json_schema", "schema": {"x": keys}}}),
        "grammar": (CHAT, {"messages": hello, "response_format": form(FIELDS)}),
        "grammars": (CHAT, {"messages": hello, "response_format": form(FIELDS // 30), "n": 32}),
        "short messages": (CHAT, {"messages": [user("a")] * min(size // 40, 40_000)}),
        "stops": (COMPLETIONS, {"prompt": ["a"] * 32, "stop": noise}),
        "prompts": (COMPLETIONS, {"prompt": ["a"] * 32, "response_format": {"type": "json_object", "schema": keys}}),
    }


def send(server, path, body):
    """Gives the status: an answer, or a refusal that is the request's own doing."""
    data = json.dumps({"max_tokens": 1} | body, separators=",:", ensure_ascii=False).encode()
    try:
        server.open(path, data).read()
    except urllib.error.HTTPError as refusal:
        assert refusal.code in (400, 413, 429), refusal.read()
        return refusal.code
    return 200


def test_costly_bodies_stay_within_the_reserve(twin):
    with serve(twin(), "--context", 512) as server:
        send(server, CHAT, {"messages": [user("Hello")]})
        idle = server.memory("VmRSS")
        for size, clients in [(LARGE, 3), (SMALL, 6)]:
            for name, (path, body) in costly(size).items():
                Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
                with ThreadPoolExecutor(clients) as pool:
                    statuses = set(pool.map(send, [server] * clients, [path] * clients, [body] * clients))
                peak = server.memory("VmHWM") - idle
                print(f"{clients} of {size} bytes, {name}: {statuses}, {peak // MIB} MiB above idle")
                assert peak < RESERVED, name
        assert send(server, CHAT, {"messages": [user("Hello")]}) == 200


def test_log_probabilities_cost_little_more_than_their_numbers(twin):
    long = {"max_tokens": 2000, "ignore_eos": True, "n_probs": 20}
    bodies = {CHAT: {"messages": [user("Hi")], "n": 2}, COMPLETIONS: {"prompt": "Hi"}, RESPONSES: {"input": "Hi"}}
    with serve(twin(), "--context", 2100) as server:
        for path, body in bodies.items():
            server.open(path, body | long | {"n_probs": 0}).read()
            before = server.memory("VmHWM")
            assert len(server.open(path, body | long).read()) > 500_000
            assert server.memory("VmHWM") - before < 12 * MIB, path


def test_more_connections_than_open_files(twin):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4096), most))
    limited = ["sh", "-c", 'ulimit -n 512 && exec "$@"', "sh", REDLITE, "serve", twin(), "--port", 0]
    body = json.dumps({"prompt": "Hi", "max_tokens": 1, "unused": "a" * 200_000})
    with started(*limited, "--backend", "cpu") as server, contextlib.ExitStack() as connections:
        send(server, COMPLETIONS, {"prompt": "Hi"})
        idle = server.memory("VmRSS")
        for _ in range(600):
            connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=20)
            connections.callback(connection.close)
            connection.request("POST", COMPLETIONS, body)
            assert json.load(connection.getresponse())["choices"]
        assert server.json("/health") and server.memory("VmRSS") - idle < 24 * MIB
