"""What agents send in a long session is served, and alike, by chats, Responses, Messages, gRPC and `LLM`."""

import json

import pytest
from openai.types.responses import Response

from clusterctl import Client, RequestError
from clusterctl.sdk.requests import chat_request, prompt_request
from llm_engine.text.processor import TextProcessor
from tests.llm_engine.text.strict_templates import TEMPLATES
from tests.support.frontends import last_prompt, named_events, say, scripted_frontends
from tests.support.text_models import sentencepiece_config

END = 2
IMAGE = "data:image/png;base64,AAAA"
NOTE = "[image omitted: this model reads only text]"
APIS = ("chat", "responses", "messages")
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
PICTURES = {
    "chat": {"type": "image_url", "image_url": {"url": IMAGE}},
    "responses": {"type": "input_image", "image_url": IMAGE},
    "messages": {"type": "image", "source": {"type": "url", "url": IMAGE}},
}
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": QUERY}


def turn(api, role, *pieces):
    """One turn in an API's own form. A piece is a text or `IMAGE`, and the role `call` calls the tool `look`."""
    text_type = "input_text" if api == "responses" else "text"
    parts = [PICTURES[api] if piece == IMAGE else {"type": text_type, "text": piece} for piece in pieces]
    special = {
        ("chat", "call"): {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look"}}]},
        ("chat", "tool"): {"role": "tool", "tool_call_id": "c", "content": parts},
        ("responses", "call"): {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        ("responses", "tool"): {"type": "function_call_output", "call_id": "c", "output": parts},
        ("messages", "call"): {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look"}]},
        ("messages", "tool"): {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": parts}],
        },
        ("messages", "developer"): {"role": "system", "content": parts},
    }
    return special.get((api, role), {"role": role, "content": parts})


def tools(api, names, schema=QUERY):
    own = {
        "chat": lambda name: {"type": "function", "function": {"name": name, "parameters": schema}},
        "responses": lambda name: {"type": "function", "name": name, "parameters": schema},
        "messages": lambda name: {"name": name, "input_schema": schema},
    }
    return list(map(own[api], names))


def post(served, api, turns, **fields):
    conversation = {"input" if api == "responses" else "messages": [turn(api, *each) for each in turns]}
    body = conversation | {"tools": tools(api, ["look"])} | fields
    return served.http.post(PATHS[api], content=json.dumps(body))  # This escapes surrogates, as JavaScript does.


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """Frontends, a client and a processor, on a template like Mistral's and a tokenizer that fills in the middle."""
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    config = sentencepiece_config(tmp_path_factory.mktemp("strict"), TEMPLATES["ministral3"], markers)
    with scripted_frontends(config) as served, Client(f"127.0.0.1:{served.frontends.grpc_port}") as client:
        served.dispatcher.script = [END]
        yield served, client, TextProcessor(config)


@pytest.mark.parametrize(
    ("turns", "shown"),
    [
        (
            [("system", "One"), ("developer", "Two"), ("user", "Three"), ("developer", "Four"), ("user", "Five")],
            "<user>Three\n\nFour\n\nFive\n",
        ),
        ([("user", "Look"), ("call",), ("tool", "Seen"), ("user", "Stop")], "<tool>Seen\n<assistant>OK.\n<user>Stop\n"),
        ([("user", "Look"), ("call",), ("tool", "A page", IMAGE)], f"<tool>A page\n{NOTE}\n"),
        ([("user", IMAGE), ("assistant", "Nice"), ("user", "Why?")], f"<user>{NOTE}\n<assistant>Nice\n<user>Why?\n"),
        ([("user", IMAGE), ("user", "Forget it")], f"<user>{NOTE}\n\nForget it\n"),
        ([("user", IMAGE), ("call",), ("tool", "Seen")], "<tool>Seen\n"),
        (
            [("user", "Look"), ("call",), ("tool", "Read"), ("user", "Attached media from tool result:", IMAGE)],
            f"tool result:\n{NOTE}\n",
        ),
        ([("user", "Look"), ("call",), ("tool", "\ude00 cut \ud83d")], "<tool>\ufffd cut \ufffd\n"),
    ],
    ids=[
        "systems",
        "interrupted",
        "screenshot",
        "old image",
        "refused image",
        "answered image",
        "caption",
        "surrogate",
    ],
)
def test_a_history_gives_the_same_prompt_by_every_way(strict, turns, shown):
    served, client, text = strict
    messages, offered = [turn("chat", *each) for each in turns], tools("chat", ["look"])
    expected = text.prepare(chat_request(messages, None, {"tools": offered})).engine_request.prompt_token_ids
    assert text.detokenize(expected).endswith(shown)
    served.dispatcher.jobs.clear()
    assert [post(served, api, turns).status_code for api in APIS] == [200] * 3
    client.chat(messages, tools=offered)
    assert [job.prompt_token_ids for job in served.dispatcher.jobs] == [expected] * 4


def test_an_image_in_the_users_last_message_is_refused_by_every_way(strict):
    served, client, text = strict
    turns = [("user", "Look"), ("call",), ("tool", IMAGE), ("user", "And this?", IMAGE), ("developer", "Be brief.")]
    params = [post(served, api, turns).json()["error"]["param"] for api in APIS]
    assert params == [f"{field}[3].content[1].type" for field in ("messages", "input", "messages")]
    for send in (client.chat, lambda messages: text.prepare(chat_request(messages, None, {}))):
        with pytest.raises(RequestError, match="reads only text"):
            send([turn("chat", *each) for each in turns])


def test_a_suffix_gives_the_same_prompt_by_every_way(strict):
    served, client, text = strict
    expected = text.prepare(prompt_request("a", None, {"suffix": "b"})).engine_request.prompt_token_ids
    assert text.detokenize(expected).endswith("a<|fim_suffix|>b<|fim_middle|>")
    served.dispatcher.jobs.clear()
    served.http.post("/v1/completions", json={"prompt": "a", "suffix": "b"})
    client.generate("a", suffix="b")
    assert [job.prompt_token_ids for job in served.dispatcher.jobs] == [expected] * 2
    echoed = served.http.post("/v1/completions", json={"prompt": "a", "suffix": "b", "echo": True})
    assert echoed.json()["error"]["param"] == "suffix"


@pytest.mark.parametrize("api", APIS)
def test_the_last_of_188_tools_can_be_called(scripted, api):
    say(scripted, '<tool_call>{"name": "t187", "arguments": {"query": "found"}}</tool_call><|im_end|>')
    offered = tools(api, [f"t{number}" for number in range(188)], {"type": "object"})
    answer = post(scripted, api, [("user", "Go")], tools=offered)
    assert answer.status_code == 200, answer.text
    assert "found" in answer.text and "<tool_call>" not in answer.text


def test_tools_that_items_bring_are_offered_and_called(scripted):
    def respond(**body):
        answer = scripted.http.post("/v1/responses", json=body)
        return Response.model_validate_json(answer.text, strict=True)

    shell, read = tools("responses", ["shell", "read"])
    declared = [{"type": "namespace", "name": "functions", "tools": [shell]}, SEARCH]
    opening = [{"type": "additional_tools", "role": "developer", "tools": declared}, turn("responses", "user", "Go")]
    say(scripted, '<tool_call>{"name": "tool_search", "arguments": {"query": "files"}}</tool_call><|im_end|>')
    first = respond(input=opening)
    (search,) = first.output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "files"})
    assert '"name": "shell"' in last_prompt(scripted) and "Finds tools." in last_prompt(scripted)

    found = [{"type": "namespace", "name": "mcp__files__", "tools": [read | {"defer_loading": True}]}]
    result = {"type": "tool_search_output", "call_id": search.call_id, "execution": "client", "tools": found}
    say(scripted, '<tool_call>{"name": "mcp__files__read", "arguments": {"query": "a"}}</tool_call><|im_end|>')
    prompts = []
    for body in (
        {"input": [*opening, search.to_dict(), result]},
        {"previous_response_id": first.id, "input": [result]},
    ):
        (call,) = respond(**body).output
        assert (call.type, call.namespace, call.name) == ("function_call", "mcp__files__", "read")
        prompts.append(last_prompt(scripted))
    assert prompts[0] == prompts[1] and '{"query": "files"}' in prompts[0]

    respond(input=[*opening, *[search.to_dict(), result] * 2], tools=[SEARCH])
    assert [last_prompt(scripted).count(text) for text in ('"name": "mcp__files__read"', "Finds tools.")] == [1, 1]


def test_another_agents_message_and_a_result_without_a_call_reach_the_model(scripted):
    scripted.dispatcher.script = [END]
    items = [
        {"type": "agent_message", "author": "/root/a", "content": [{"type": "input_text", "text": "Done."}]},
        {"type": "function_call_output", "name": "notify", "output": "Built."},
    ]
    scripted.http.post("/v1/responses", json={"input": items})
    assert "user\nFrom /root/a:\nDone." in last_prompt(scripted) and "tool\nBuilt." in last_prompt(scripted)


def test_at_every_token_limit_a_call_is_whole_or_incomplete_and_no_markup_is_text(scripted):
    call = '<tool_call>\n{"name": "look", "arguments": {"query": "a b"}}\n</tool_call>'
    ids, seen = say(scripted, f"Wait.\n{call}\n{call}<|im_end|>"), set()
    for limit in range(1, len(ids)):
        response = named_events(post(scripted, "responses", [("user", "Go")], max_output_tokens=limit, stream=True))[-1]
        text, *calls = response["response"]["output"]
        assert response["type"] == "response.incomplete" and "Wait.\n".startswith(text["content"][0]["text"])
        assert all(item["type"] == "function_call" for item in calls)
        assert all(item["arguments"] == '{"query": "a b"}' for item in calls if item["status"] == "completed")
        seen.add(tuple(item["status"] for item in calls))

        message = post(scripted, "messages", [("user", "Go")], max_tokens=limit).json()
        assert [block["type"] for block in message["content"]] == ["text", *["tool_use"] * len(calls)]
        assert (message["stop_reason"], message["content"][0]["text"]) == ("max_tokens", text["content"][0]["text"])
    assert seen == {(), ("incomplete",), ("completed",), ("completed", "incomplete"), ("completed", "completed")}


def test_a_call_that_a_stop_string_cuts_is_not_given_to_be_run(scripted):
    say(scripted, '<tool_call>{"name": "look", "arguments": {"query": "a halt b"}}</tool_call><|im_end|>')
    (call,) = post(scripted, "responses", [("user", "Go")], stop=["halt"]).json()["output"]
    message = post(scripted, "messages", [("user", "Go")], stop_sequences=["halt"]).json()
    assert (call["status"], message["stop_reason"]) == ("incomplete", "stop_sequence")


def test_every_api_counts_the_same_reasoning_tokens(scripted):
    thought = say(scripted, "<think>one two three")
    say(scripted, "<think>one two three</think>Four.<|im_end|>")
    hello = [("user", "Go")]
    counts = (
        post(scripted, "chat", hello).json()["usage"]["completion_tokens_details"]["reasoning_tokens"],
        post(scripted, "responses", hello).json()["usage"]["output_tokens_details"]["reasoning_tokens"],
        post(scripted, "messages", hello, thinking={"type": "adaptive"}).json()["usage"]["output_tokens_details"],
    )
    assert counts == (len(thought), len(thought), {"thinking_tokens": len(thought)})
