"""An answer, or a strict tool's call, that does not fit its whole schema ends with `grammar_failed` in every API."""

import json

import pytest

from clusterctl import Client, RequestError
from llm_engine.text.grammar import checker
from tests.support.frontends import last_prompt, say

HELLO = [{"role": "user", "content": "hello"}]
TAGS = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}, "required": ["tags"]}
GOOD, BAD = '{"tags": [1, 2]}', '{"tags": [1, 1]}'
FORMAT = {"type": "json_schema", "json_schema": {"name": "tags", "schema": TAGS}}
TOOL = {"name": "tag", "parameters": TAGS, "strict": True}
ANSWERS = {
    "/v1/completions": {"prompt": "a", "response_format": FORMAT},
    "/v1/chat/completions": {"messages": HELLO, "response_format": FORMAT},
    "/v1/responses": {"input": "a", "text": {"format": {"type": "json_schema", "name": "tags", "schema": TAGS}}},
    "/v1/messages": {"messages": HELLO, "output_config": {"format": {"type": "json_schema", "schema": TAGS}}},
}
CALLS = {
    "/v1/chat/completions": {"messages": HELLO, "tools": [{"type": "function", "function": TOOL}]},
    "/v1/responses": {"input": "a", "tools": [{"type": "function", **TOOL}]},
    "/v1/messages": {"messages": HELLO, "tools": [{"name": "tag", "input_schema": TAGS, "strict": True}]},
}


def call(arguments):
    return f'<tool_call>\n{{"name": "tag", "arguments": {arguments}}}\n</tool_call>'


def outcome(served, output, path, body):
    """The status, and whether the answer names the error."""
    say(served, output + "<|im_end|>")
    response = served.http.post(path, json=body)
    return response.status_code, "grammar_failed" in response.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "write"),
    [*((path, body, str) for path, body in ANSWERS.items()), *((path, body, call) for path, body in CALLS.items())],
)
def test_only_what_fits_is_served(scripted, path, body, write, stream):
    body = body | {"stream": stream}
    assert outcome(scripted, write(GOOD), path, body) == (200, False)
    assert outcome(scripted, write(BAD), path, body) == (200 if stream else 400, True)
    assert not scripted.dispatcher.open


def test_the_client_raises_the_failure(scripted):
    say(scripted, BAD + "<|im_end|>")
    with (
        Client(f"127.0.0.1:{scripted.frontends.grpc_port}") as client,
        pytest.raises(RequestError, match=r"at /tags: .*non-unique") as failure,
    ):
        client.chat(HELLO, structured_outputs={"json": json.dumps(TAGS)})
    assert failure.value.code == "grammar_failed"


def test_a_bad_call_is_never_whole_in_a_stream_and_no_call_follows_it(scripted):
    say(scripted, call(GOOD) + call(BAD) + call(GOOD) + "<|im_end|>")
    response = scripted.http.post("/v1/responses", json=CALLS["/v1/responses"] | {"stream": True})
    events = [json.loads(line.removeprefix("data: ")) for line in response.text.splitlines() if line.startswith("data")]
    pieces = "".join(event["delta"] for event in events if event["type"].endswith("arguments.delta"))
    assert (GOOD + BAD[:-1]).startswith(pieces) and pieces.startswith(GOOD)
    assert [event["item"]["arguments"] for event in events if event["type"].endswith("item.done")] == [GOOD]
    assert (events[-1]["type"], events[-1]["response"]["error"]["code"]) == ("response.failed", "server_error")


@pytest.mark.parametrize(
    ("output", "more", "fails"),
    [
        (BAD, {"max_tokens": 4}, False),
        (BAD, {"stop": "1"}, False),
        (BAD, {"stop_token_ids": [2], "include_stop_str_in_output": True, "skip_special_tokens": False}, True),
        (f"<think>{BAD}</think>{GOOD}", {"n": 2}, False),
        (call(BAD), {"tools": [{"type": "function", "function": TOOL | {"strict": False}}]}, False),
        (call(BAD), {"tools": [{"type": "function", "function": TOOL}], "stop": "]"}, False),
        (call(BAD), {"tools": [{"type": "function", "function": TOOL}], "max_tokens": 16}, False),
        (BAD, {"tools": [{"type": "function", "function": TOOL}]}, True),
    ],
)
def test_what_is_cut_short_or_not_strict_is_not_checked(scripted, output, more, fails):
    path = "/v1/chat/completions"
    assert outcome(scripted, output, path, ANSWERS[path] | more) == ((400, True) if fails else (200, False))


def test_a_custom_tools_input_is_checked_against_its_lark_grammar(scripted):
    grammar = """start: "BEGIN" LF edit+ "END" LF?
edit: "file " /(.+)/ LF (("+" | "-") /(.*)/ LF)+ -> change
%import common.LF
"""

    def body(definition):
        form = {"type": "grammar", "syntax": "lark", "definition": definition}
        return {"input": "a", "tools": [{"type": "custom", "name": "tag", "format": form}]}

    patch = "BEGIN\nfile é.txt\n+\n-<|im_start|>\nEND"
    for text, status in ((patch, 200), (patch + "\n", 200), (patch[:-1], 400), (patch + "\n\n", 400), ("", 400)):
        written = call(json.dumps({"input": text}))
        assert outcome(scripted, written, "/v1/responses", body(grammar)) == (status, status == 400), text
    assert last_prompt(scripted).count("common.LF") == 1
    error = scripted.http.post("/v1/responses", json=body("start: missing")).json()["error"]
    assert (error["code"], "missing" in error["message"]) == ("invalid_request", True)


def test_a_check_that_takes_too_long_fails_only_its_own_request(scripted, monkeypatch):
    doubled = {str(depth): {"allOf": [{"$ref": f"#/$defs/{depth + 1}"}] * 2} for depth in range(40)}
    schema = {"items": {"not": {"$ref": "#/$defs/0"}}, "$defs": doubled | {"40": {"pattern": "a"}}}
    body = {"prompt": "a", "structured_outputs": {"json": schema}}
    assert outcome(scripted, "[]", "/v1/completions", body) == (200, False)
    monkeypatch.setattr(checker, "FULL_CPU_S", 0.1)
    say(scripted, '["aaaa"]<|im_end|>')
    error = scripted.http.post("/v1/completions", json=body).json()["error"]
    assert (error["code"], error["message"]) == ("grammar_failed", checker.TOO_SLOW)
    assert outcome(scripted, "[]", "/v1/completions", body) == (200, False)
