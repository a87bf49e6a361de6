"""The providers' own SDKs, with every response validated against their types."""

import json
from typing import Literal

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from serving import scripted, serve, user
from sources import llama_template

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
FUNCTION = {"name": "forecast", "description": "Get the weather forecast for a city", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "forecast", "input_schema": SCHEMA}]
ASK = {"model": "any", "messages": [user("What is the weather in Paris for the next 3 days?")]}
GREEDY = {"extra_body": {"temperature": 0}}


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]
    sure: bool


def clients(server, key="key"):
    options = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=server.url + "/v1", **options), anthropic.Anthropic(base_url=server.url, **options)


@pytest.fixture(scope="module", params=["Qwen-Qwen3-0.6B", "Qwen3-Coder", "Qwen3.5-4B"])
def sdks(request, twin):
    model = twin("--template", llama_template(request.param))
    with serve(model, "--exact", "--api-key", "key", "--context", 4096) as server:
        yield clients(server)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_each_api_streams_what_it_returns(sdks):
    ai, claude = sdks
    plain = {"extra_body": {"temperature": 0, "ignore_eos": True, "enable_thinking": False}}
    whole = ai.chat.completions.create(**ASK, max_tokens=20, logprobs=True, top_logprobs=2, **plain)
    text = whole.choices[0].message.content
    assert text and whole.usage.completion_tokens == len(whole.choices[0].logprobs.content) == 20
    chunks = list(
        ai.chat.completions.create(**ASK, max_tokens=20, stream=True, stream_options={"include_usage": True}, **plain)
    )
    assert "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices) == text
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens > 0

    ask = {"model": "any", "input": ASK["messages"], "max_output_tokens": 20, **plain}
    assert ai.responses.create(**ask).output_text == text
    assert list(ai.responses.create(**ask, stream=True))[-1].response.output_text == text

    assert claude.messages.create(**ASK, max_tokens=20, **plain).content[0].text == text
    with claude.messages.stream(**ASK, max_tokens=20, **plain) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.stop_reason) == (text, "max_tokens")
    counted = claude.messages.count_tokens(**ASK).input_tokens
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens == whole.usage.prompt_tokens

    assert ai.completions.create(model="any", prompt="Once", logprobs=1, **plain).usage.completion_tokens == 16
    assert ai.models.list().data[0].id == claude.models.list().data[0].id == "twin"


def test_random_weights_are_held_to_schemas(sdks):
    ai, claude = sdks
    for seed in range(3):
        hot = {"extra_body": {"seed": seed, "temperature": 1, "top_k": 0, "top_p": 1}}
        one = {"tool_choice": "required", "parallel_tool_calls": False, **hot}
        chat = ai.chat.completions.create(**ASK, tools=CHAT_TOOLS, **one).choices[0].message.tool_calls[0].function
        item = ai.responses.create(model="any", input="Go", tools=RESPONSES_TOOLS, **one).output[0]
        choice = {"type": "tool", "name": "forecast", "disable_parallel_tool_use": True}
        block = claude.messages.create(**ASK, max_tokens=500, tools=ANTHROPIC_TOOLS, tool_choice=choice, **hot).content[
            0
        ]
        for arguments in (json.loads(chat.arguments), json.loads(item.arguments), block.input):
            jsonschema.validate(arguments, SCHEMA)
        assert ai.chat.completions.parse(**ASK, response_format=Verdict, **hot).choices[0].message.parsed
        assert ai.responses.parse(model="any", input="Go", text_format=Verdict, **hot).output_parsed
        verdict = {"type": "json_schema", "schema": Verdict.model_json_schema() | {"additionalProperties": False}}
        Verdict.model_validate_json(
            claude.messages.create(**ASK, max_tokens=99, output_config={"format": verdict}, **hot).content[0].text
        )


def test_errors_are_each_sdks_own(sdks):
    ai, claude = sdks
    long = {"model": "any", "messages": [user("1" * 5000)], "max_tokens": 9}
    with pytest.raises(openai.BadRequestError, match="4096") as overflow:
        ai.chat.completions.create(**long)
    assert overflow.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 5\d\d\d tokens > 4096"):
        claude.messages.create(**long)
    for client, error in ((ai, openai.AuthenticationError), (claude, anthropic.AuthenticationError)):
        with pytest.raises(error):
            client.with_options(api_key="wrong").models.list()


def test_stream_helpers_assemble_reasoning_and_parallel_calls(twin):
    arguments = [{"city": 'a } "', "days": 1}, {"city": "é", "days": 2}]
    calls = "".join(
        f"\n<tool_call>\n{json.dumps({'name': 'forecast', 'arguments': each})}\n</tool_call>" for each in arguments
    )
    with scripted(twin(), [("Paris", "<think>\nHm.\n</think>\n\nOne moment." + calls), ("sunny", "Fine.")]) as server:
        ai, claude = clients(server)

        with ai.chat.completions.stream(**ASK, tools=CHAT_TOOLS) as stream:
            message = stream.get_final_completion().choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm.", "One moment.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == arguments
        history = [
            *ASK["messages"],
            message,
            {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sunny"},
        ]
        assert (
            ai.chat.completions.create(model="any", messages=history, tools=CHAT_TOOLS).choices[0].message.content
            == "Fine."
        )

        with ai.responses.stream(model="any", input="Paris?", tools=RESPONSES_TOOLS) as stream:
            response = stream.get_final_response()
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
        result = [{"type": "function_call_output", "call_id": response.output[2].call_id, "output": "sunny"}]
        assert ai.responses.create(model="any", input=result, previous_response_id=response.id).output_text == "Fine."

        with claude.messages.stream(**ASK, max_tokens=999, tools=ANTHROPIC_TOOLS) as stream:
            thinking, text, *uses = blocks = stream.get_final_message().content
        assert (thinking.thinking, text.text, [use.input for use in uses]) == ("Hm.", "One moment.", arguments)
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": "sunny"} for use in uses]
        history = [*ASK["messages"], {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        assert claude.messages.create(model="any", messages=history, max_tokens=99).content[0].text == "Fine."


def test_granite_calls_a_tool_and_uses_its_result(granite):
    # Without a system message the template puts today's date in the prompt, and the answer could change with it.
    rule = "You have tools. When one is needed, respond with <tool_call> followed by a JSON list of the tools used."
    ask = ASK | {"messages": [{"role": "system", "content": rule}, *ASK["messages"]]}
    with serve(granite) as server:
        ai, _ = clients(server)
        for choice in ("auto", "required"):
            first = ai.chat.completions.create(**ask, tools=CHAT_TOOLS, tool_choice=choice, max_tokens=99, **GREEDY)
            message = first.choices[0].message
            assert message.tool_calls, message.content
            assert json.loads(message.tool_calls[0].function.arguments) == {"city": "Paris", "days": 3}
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": '{"sky": "snow", "celsius": -4}'}
        history = [*ask["messages"], message, result]
        second = ai.chat.completions.create(model="any", messages=history, tools=CHAT_TOOLS, max_tokens=40, **GREEDY)
        assert "snow" in second.choices[0].message.content.lower()
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 4
