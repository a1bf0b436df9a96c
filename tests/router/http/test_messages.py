"""The Messages API, as the `anthropic` package reads it and as coding agents call it."""

from itertools import groupby

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from llm_engine.spec.errors import RequestError
from tests.support.frontends import last_prompt, named_events, say, scripted_frontends
from tests.support.text_models import WEATHER, smollm2_config

HELLO = [{"role": "user", "content": "hello"}]
TOOL = {
    "name": "get_weather",
    "description": "The weather in a city",
    "input_schema": WEATHER["function"]["parameters"],
}
REQUEST = {"model": "second", "max_tokens": 100, "messages": HELLO}
THINKING = {"type": "enabled", "budget_tokens": 50}
CALL = (
    "<think>\nI need data.</think>\n\nOne moment."
    '<tool_call>{"name": "get_weather", "arguments": {"city": "Zürich"}}</tool_call><|im_end|>'
)
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture
def client(scripted):
    with anthropic.Anthropic(base_url=scripted.url, api_key="none", max_retries=0) as client:
        yield client


def create(served, **body):
    return served.http.post("/v1/messages?beta=true", json=REQUEST | body)


def test_thinking_text_and_tool_use_are_blocks_whole_and_streamed(scripted, client):
    ids = say(scripted, CALL)
    whole = Message.model_validate_json(create(scripted, tools=[TOOL], thinking=THINKING).text, strict=True)
    with client.messages.stream(**REQUEST, tools=[TOOL], thinking=THINKING) as stream:
        gathered = stream.get_final_message()
    counted = client.messages.count_tokens(model="second", messages=HELLO, tools=[TOOL], thinking=THINKING)
    assert counted.input_tokens == len(scripted.dispatcher.jobs[0].prompt_token_ids)
    for message in (whole, gathered):
        thought, text, call = message.content
        assert (thought.thinking, text.text, call.input) == ("I need data.", "One moment.", {"city": "Zürich"})
        assert thought.signature and call.id
        usage = message.usage
        assert (message.stop_reason, usage.input_tokens, usage.output_tokens) == (
            "tool_use",
            counted.input_tokens,
            len(ids),
        )


def test_events_come_in_anthropics_order(scripted):
    say(scripted, CALL)
    events = named_events(create(scripted, tools=[TOOL], thinking=THINKING, stream=True))
    for event in events:
        EVENT.validate_python(event, strict=True)
    kinds = [event.get("delta", {}).get("type", event["type"]) for event in events]
    start, stop = "content_block_start", "content_block_stop"
    blocks = [
        start,
        "thinking_delta",
        "signature_delta",
        stop,
        start,
        "text_delta",
        stop,
        start,
        "input_json_delta",
        stop,
    ]
    assert [kind for kind, _ in groupby(kinds)] == ["message_start", *blocks, "message_delta", "message_stop"]
    assert [event["index"] for event in events if event["type"] == stop] == [0, 1, 2]


def test_a_coding_agents_second_turn_extends_its_first_though_the_billing_line_changes(scripted):
    def turn(stamp, messages):
        cached = {"cache_control": {"type": "ephemeral"}}
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};"},
            {"type": "text", "text": "You are an agent.", **cached},
        ]
        extras = {
            "metadata": {"user_id": "u"},
            "context_management": {"edits": []},
            "output_config": {"effort": "high"},
        }
        thinking = {"type": "adaptive"}
        body = {"system": system, "tools": [TOOL | cached], "max_tokens": 32_000, "thinking": thinking, **extras}
        return create(scripted, messages=messages, **body).json()["content"], last_prompt(scripted)

    say(scripted, CALL)
    content, first = turn("1a2b3", HELLO)
    result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": [{"type": "text", "text": "Rain"}]}
    answered = [{"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, *content]}]
    _, second = turn(
        "4c5d6", [*HELLO, *answered, {"role": "user", "content": [result, {"type": "text", "text": "Go"}]}]
    )
    assert "system\nYou are an agent." in first and "billing" not in first
    assert second.startswith(first + CALL.rpartition("\n")[2].removesuffix("<|im_end|>"))
    assert second.index("tool\nRain") < second.index("user\nGo")


def test_cache_hits_are_counted_apart_from_the_other_input_tokens(scripted, client):
    scripted.dispatcher.script, scripted.dispatcher.cached_tokens = [827, 2], 4
    with client.messages.stream(**REQUEST) as stream:
        usage = stream.get_final_message().usage
    prompt_tokens = len(scripted.dispatcher.jobs[0].prompt_token_ids)
    assert (usage.cache_read_input_tokens, usage.input_tokens) == (4, prompt_tokens - 4)


def test_a_last_turn_of_the_assistant_is_continued_and_thinking_is_off_unless_asked_for(scripted):
    scripted.dispatcher.script = [827, 2]
    create(scripted, messages=[*HELLO, {"role": "assistant", "content": "The answer is"}])
    assert last_prompt(scripted).endswith("assistant\nThe answer is")
    create(scripted)
    assert last_prompt(scripted).rstrip().endswith("<think></think>")


@pytest.mark.parametrize(
    ("body", "reason", "sequence"),
    [
        ({}, "end_turn", None),
        ({"max_tokens": 1}, "max_tokens", None),
        ({"stop_sequences": ["two"]}, "stop_sequence", "two"),
        ({"messages": [{"role": "user", "content": " two" * 8150}]}, "model_context_window_exceeded", None),
    ],
    ids=["end", "max_tokens", "stop", "context"],
)
def test_the_stop_reason_says_what_ended_the_answer(scripted, body, reason, sequence):
    scripted.dispatcher.script = [827] * 60 + [2]
    message = Message.model_validate_json(create(scripted, **body).text, strict=True)
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_a_tool_choice_and_an_output_format_are_enforced(scripted):
    scripted.dispatcher.script = [2]
    form = {"type": "json_schema", "schema": TOOL["input_schema"]}
    create(scripted, tools=[TOOL], tool_choice={"type": "any"})
    create(scripted, tools=[TOOL], tool_choice={"type": "tool", "name": "get_weather"})
    create(scripted, output_config={"format": form})
    assert ["city" in job.sampling.grammar for job in scripted.dispatcher.jobs] == [True] * 3


@pytest.mark.parametrize(
    ("body", "status", "kind", "named"),
    [
        (
            {"tools": [{"type": "web_search_20250305", "name": "s"}]},
            400,
            "invalid_request_error",
            "web_search_20250305",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "invalid_request_error", "'image'"),
        ({"mcp_servers": [{"type": "url"}]}, 400, "invalid_request_error", "mcp_servers"),
        ({"model": "other"}, 404, "not_found_error", "'other'"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_refusal_has_anthropics_error_body(scripted, body, status, kind, named):
    response = create(scripted, **body)
    error = ErrorResponse.model_validate_json(response.text, strict=True).error
    assert (response.status_code, error.type, named in error.message) == (status, kind, True)


def test_a_failure_in_a_stream_is_an_error_event(scripted, client):
    scripted.dispatcher.script = [827, RequestError("shutting_down", "why")]
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(client.messages.create(**REQUEST, stream=True))


def test_the_key_may_be_in_either_header():
    with scripted_frontends(smollm2_config(), api_keys=("right",)) as served:

        def status(headers):
            return served.http.post("/v1/messages/count_tokens", json={"messages": HELLO}, headers=headers).status_code

        assert status({"x-api-key": "right"}) == status({"x-api-key": "wrong", "authorization": "Bearer right"}) == 200
        assert status({"x-api-key": "right", "authorization": "Bearer wrong"}) == 200
        assert status({"x-api-key": "wrong"}) == status({}) == 401
