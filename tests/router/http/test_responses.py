"""The Responses API, as the `openai` package reads it and as coding agents call it."""

import json
from itertools import groupby

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from llm_engine.spec.errors import RequestError
from llm_engine.text.detokenizer import Detokenizer
from llm_engine.text.grammar.matcher import GrammarCompiler, GrammarMatcher
from llm_engine.text.processor import TextProcessor
from llm_engine.text.result import CompletionOutput, ToolCall
from router.frontend.http.body import parse_body
from router.frontend.http.responses.items import Item, read_items
from router.frontend.http.responses.request import ResponsesRequest
from tests.support.frontends import last_prompt, named_events, say, scripted_frontends
from tests.support.text_models import CLOCK, HERMES_TEMPLATE, WEATHER, allowed_ids, smollm2_config

TOOLS = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
CALLS = (
    "<think>\nI need data.</think>\n\nOne moment.\n"
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Zürich"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call><|im_end|>'
)
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def client(scripted):
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def respond(served, **body):
    return served.http.post("/v1/responses", json={"input": "hello"} | body)


def streamed(served, **body):
    events = named_events(respond(served, stream=True, **body))
    assert [EVENT.validate_python(event, strict=True).sequence_number for event in events] == list(range(len(events)))
    return events


def test_reasoning_text_and_calls_are_items_whole_and_streamed(scripted, client):
    ids = say(scripted, CALLS)
    whole = Response.model_validate_json(respond(scripted, tools=TOOLS).text, strict=True)
    with client.responses.stream(model="second", input="hello", tools=TOOLS) as stream:
        gathered = stream.get_final_response()
    for response in (whole, gathered):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text.strip()) == ("I need data.", "One moment.")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == [
            ("get_weather", {"city": "Zürich"}),
            ("get_time", {}),
        ]
        usage = response.usage
        assert (response.status, usage.output_tokens) == ("completed", len(ids))
        assert usage.input_tokens == len(scripted.dispatcher.jobs[0].prompt_token_ids)
        assert 0 < usage.output_tokens_details.reasoning_tokens < 15


def test_events_come_in_openais_order_and_their_deltas_add_up(scripted):
    say(scripted, CALLS)
    events = streamed(scripted, tools=TOOLS)

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    expected = ["created", "in_progress", *text("reasoning_text"), *text("output_text"), *call, *call, "completed"]
    assert [name for name, _ in groupby(event["type"].removeprefix("response.") for event in events)] == expected
    for done in events[-1]["response"]["output"]:
        deltas = "".join(event.get("delta", "") for event in events if event.get("item_id") == done["id"])
        assert deltas == (done.get("arguments") or done["content"][0]["text"])


def test_every_way_of_sending_a_second_turn_gives_the_chat_apis_prompt(scripted):
    say(scripted, CALLS)
    request = {"tools": TOOLS, "instructions": "Be brief.", "include": ["reasoning.encrypted_content"]}
    first = respond(scripted, **request).json()
    opening = last_prompt(scripted)
    _, text, *calls = first["output"]
    results = [{"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"} for call in calls]
    hello = {"role": "user", "content": [{"type": "input_text", "text": "hello"}]}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    past_calls = [{"id": call["call_id"], "function": call} for call in calls]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "hello"},
        {"role": "assistant", "content": text["content"][0]["text"], "tool_calls": past_calls},
        *({"role": "tool", "tool_call_id": call["call_id"], "content": "Rain"} for call in calls),
    ]
    scripted.http.post("/v1/chat/completions", json={"messages": messages, "tools": [WEATHER, CLOCK]})
    expected = last_prompt(scripted)
    assert expected.startswith(opening) and "Zürich" in expected
    for second in (
        {"previous_response_id": first["id"], "input": results},
        {"input": [hello, *first["output"], *results], "store": False},
        {"input": [hello, *references, *results]},
    ):
        assert respond(scripted, **request, **second).status_code == 200
        assert last_prompt(scripted) == expected


def test_a_coding_agents_request_with_custom_tools_and_namespaces_is_served(scripted):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": r"a\sb"}}
    group = {"type": "namespace", "name": "mcp__clock__", "description": "A clock", "tools": TOOLS[1:]}
    request = {
        "instructions": "You are an agent.",
        "input": [
            {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
            for role, text in (("developer", "Ask first."), ("user", "<cwd>/</cwd>"), ("user", "Fix it."))
        ],
        "tools": [patch, group],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "session",
        "client_metadata": {"a": "b"},
    }
    say(
        scripted,
        '<tool_call>{"name": "patch", "arguments": {"input": "a\\nb"}}</tool_call>'
        '<tool_call>{"name": "mcp__clock__get_time", "arguments": {}}</tool_call><|im_end|>',
    )
    response = streamed(scripted, **request)[-1]["response"]
    opening = last_prompt(scripted)
    assert "system\nAsk first." in opening and "user\nFix it." in opening
    custom, grouped = response["output"]
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", "a\nb")
    assert (grouped["type"], grouped["namespace"], grouped["name"]) == ("function_call", "mcp__clock__", "get_time")
    assert scripted.http.get(f"/v1/responses/{response['id']}").status_code == 404

    request["input"] += [
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA-another-servers"},
        custom,
        grouped,
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Done"},
        {
            "type": "function_call_output",
            "call_id": grouped["call_id"],
            "output": [{"type": "input_text", "text": "9"}],
        },
    ]
    assert respond(scripted, **request).status_code == 200
    added = last_prompt(scripted).removeprefix(opening)
    assert added.startswith('<tool_call>{"name": "patch", "arguments": {"input": "a\\nb"}}')
    assert '"mcp__clock__get_time"' in added and "Done" in added


def test_a_custom_tools_regex_holds_its_whole_input():
    tool = {"type": "custom", "name": "pick", "format": {"type": "grammar", "syntax": "regex", "definition": "a+|b"}}
    body = parse_body(
        json.dumps({"input": "Go", "tools": [tool], "tool_choice": "required"}).encode(), ResponsesRequest
    )
    text = TextProcessor(smollm2_config(), HERMES_TEMPLATE)
    body.chat_template_kwargs = {"enable_thinking": False}
    grammar = text.prepare(body.requests(body.items())[0]).engine_request.sampling.grammar
    compiler = GrammarCompiler(smollm2_config())

    def may_follow(written):
        opened = text.tokenize(f'<tool_call>\n{{"name": "pick", "arguments": {{"input": "{written}')
        return {text.detokenize([each])[0] for each in allowed_ids(GrammarMatcher(compiler, grammar), opened)}

    assert (may_follow("aa"), may_follow("b")) == ({"a", '"'}, {'"'})


def test_a_token_that_ends_a_call_and_goes_on_in_text_keeps_the_call_whole(scripted, monkeypatch):
    deltas = [
        CompletionOutput(0, tool_calls=[ToolCall(0, "abcdefghi", "get_time", "{")]),
        CompletionOutput(0, text="Done", tool_calls=[ToolCall(0, "", "", "}")], finish_reason="tool_calls"),
    ]
    monkeypatch.setattr(Detokenizer, "decode", lambda *_: deltas.pop(0))
    scripted.dispatcher.script = [827, 2]
    call, text = respond(scripted, tools=TOOLS).json()["output"]
    assert (call["arguments"], text["content"][0]["text"]) == ("{}", "Done")


def test_packed_reasoning_alone_brings_the_reasoning_back(scripted):
    say(scripted, CALLS)
    thought = respond(scripted, tools=TOOLS, include=["reasoning.encrypted_content"]).json()["output"][0]
    (message,) = read_items(None, [Item("reasoning", encrypted_content=thought["encrypted_content"])]).messages
    assert message.reasoning == "I need data."


def test_a_stored_conversation_cannot_grow_past_the_limit_of_a_body(scripted):
    scripted.dispatcher.script = [2]
    body = {"input": [{"type": "reasoning", "encrypted_content": "x" * 5_000_000}, {"role": "user", "content": "Hi"}]}
    second = respond(scripted, previous_response_id=respond(scripted, **body).json()["id"], **body).json()
    assert "8,388,608 bytes" in respond(scripted, previous_response_id=second["id"]).json()["error"]["message"]


def test_an_answer_that_runs_out_of_tokens_or_of_context_is_incomplete(scripted):
    scripted.dispatcher.script = [827] * 200
    last = streamed(scripted, max_output_tokens=3)[-1]
    assert (last["type"], last["response"]["output"][0]["status"]) == ("response.incomplete", "incomplete")
    fitted = respond(scripted, input=" two" * 8100, max_output_tokens=32_000).json()
    assert (fitted["incomplete_details"]["reason"], fitted["usage"]["total_tokens"]) == ("max_output_tokens", 8192)


def test_a_failure_in_a_stream_is_an_error_and_a_failed_response(scripted, client):
    scripted.dispatcher.script = [827, RequestError("non_finite_logits", "why")]
    *_, error, failed = streamed(scripted)
    assert (error["code"], failed["response"]["error"]["message"]) == ("non_finite_logits", "why")
    with pytest.raises(openai.APIError, match="why"):
        list(client.responses.create(model="second", input="hello", stream=True))


def test_a_text_format_is_enforced_and_parsed(scripted, client):
    class Place(pydantic.BaseModel):
        city: str

    say(scripted, '{"city": "Oslo"}<|im_end|>')
    assert client.responses.parse(model="second", input="hello", text_format=Place).output_parsed == Place(city="Oslo")
    assert "city" in scripted.dispatcher.jobs[-1].sampling.grammar


@pytest.mark.parametrize(
    ("body", "param", "named"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
        ({"tools": [{"type": "tool_search"}]}, "tools[0].type", "tool_search"),
        (
            {"input": [{"role": "user"}, {"type": "additional_tools", "tools": [{"type": "mcp"}]}]},
            "input[1].tools[0].type",
            "mcp",
        ),
        ({"input": [{"type": "computer_call"}]}, "input[0].type", "computer_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type", "image"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "required"),
        ({"input": [{"type": "item_reference", "id": "msg_1_0"}]}, "input[0].id", "not found"),
        ({"input": []}, "input", "empty"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "not found"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_what_is_hosted_or_missing_is_refused_by_name(scripted, body, param, named):
    response = respond(scripted, **body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], named in error["message"]) == (400, param, True)


def test_a_key_reads_follows_and_deletes_only_its_own_responses():
    with scripted_frontends(smollm2_config(), api_keys=("mine", "theirs")) as served:
        served.dispatcher.script = [827, 2]
        mine, theirs = (openai.OpenAI(base_url=f"{served.url}/v1", api_key=key) for key in ("mine", "theirs"))
        made = mine.responses.create(input="hello")
        for call in (theirs.responses.retrieve, theirs.responses.delete):
            with pytest.raises(openai.NotFoundError):
                call(made.id)
        for body in ({"previous_response_id": made.id, "input": "more"}, {"input": [{"id": made.output[0].id}]}):
            with pytest.raises(openai.BadRequestError, match="not found"):
                theirs.responses.create(**body)
        assert mine.responses.retrieve(made.id) == made
        second = mine.responses.create(previous_response_id=made.id, input="more")
        mine.responses.delete(made.id)
        with pytest.raises(openai.NotFoundError):
            mine.responses.retrieve(made.id)
        third = mine.responses.create(previous_response_id=second.id, input="more")
        assert made.usage.input_tokens < second.usage.input_tokens < third.usage.input_tokens
