"""What real clients, browsers and proxies send and expect, on every API."""

import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.client import HTTPResponse

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Output, Token
from router.frontend.http import fields, streaming
from tests.support.clusters import wait_until
from tests.support.frontends import events, last_prompt, say, scripted_frontends
from tests.support.text_models import CLOCK, WEATHER, smollm2_config

HELLO = [{"role": "user", "content": "hello"}]
WORD, EOS = 827, 2
CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call><|im_end|>'
PATHS = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")


def body_for(path, text="hello", **more):
    field = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(path)
    return ({field: text} if field else {"messages": [{"role": "user", "content": text}]}) | more


def chat(served, **body):
    return served.http.post("/v1/chat/completions", json={"messages": HELLO} | body)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("piece_bytes", [7, 10_000])
def test_a_request_for_an_upgrade_is_answered_in_http_1_1(scripted, chunked, piece_bytes):
    data = b'{"prompt": "one two"}'
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
    head += b"HTTP2-Settings: AAEAAEAAAAIAAAAB\r\n"
    framing = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" if chunked else b"Content-Length: %d\r\n\r\n%b"
    sent = head + framing % (len(data), data)
    with socket.create_connection(("127.0.0.1", scripted.frontends.http_port), timeout=60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(2):
            for start in range(0, len(sent), piece_bytes):
                connection.sendall(sent[start : start + piece_bytes])
            response = HTTPResponse(connection)
            response.begin()
            assert (response.status, json.load(response)["count"]) == (200, 2)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("tokens", [8429, 200_000])
def test_a_prompt_past_the_context_length_has_the_words_that_clients_search_for(scripted, path, tokens):
    response = scripted.http.post(path, json=body_for(path, " two" * tokens, stream=True))
    error = response.json()["error"]
    words = "prompt is too long" if path == "/v1/messages" else "This model's maximum context length is 8192 tokens"
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert error["message"].startswith(words) and ",429" not in error["message"]
    assert error["message"].count("8192") == error["message"].count("prompt") == 1


def test_a_prediction_is_answered_with_the_counts_of_accepted_and_rejected_tokens(scripted, monkeypatch):
    submit, scripted.dispatcher.script = scripted.dispatcher.submit, [WORD, EOS]

    def submit_with_drafts(*arguments):
        generation = submit(*arguments)
        for route in generation.routes:
            route.drafted_tokens, route.accepted_tokens = 4, 1
        return generation

    def details(**more):
        answer = scripted.http.post("/v1/chat/completions", json={"messages": HELLO, "n": 2} | more).json()
        return ChatCompletion(**answer).usage.completion_tokens_details

    monkeypatch.setattr(scripted.dispatcher, "submit", submit_with_drafts)
    counts = details(prediction={"type": "content", "content": "two"})
    assert (counts.accepted_prediction_tokens, counts.rejected_prediction_tokens) == (2, 6)
    assert details().accepted_prediction_tokens is None


@pytest.mark.parametrize("path", PATHS)
def test_max_tokens_of_minus_one_is_the_rest_of_the_context(scripted, path):
    scripted.dispatcher.script = [EOS]
    assert scripted.http.post(path, json=body_for(path, max_tokens=-1)).status_code == 200
    (job,) = scripted.dispatcher.jobs
    assert len(job.prompt_token_ids) + job.sampling.max_tokens == 8192


def test_an_unknown_field_is_ignored_and_logged_once_within_a_bound(scripted, caplog, monkeypatch):
    monkeypatch.setattr(fields, "_logged", set())
    scripted.dispatcher.script = [EOS]
    neutral = {"repeat_penalty": 1.0, "mirostat": 0, "bad_words": [], "verbosity": "low", "reasoning_effort": "high"}
    with caplog.at_level(logging.WARNING, fields.log.name):
        for path in PATHS:
            assert scripted.http.post(path, json=body_for(path, **{"keep\nalive": "secret"})).status_code == 200
        assert len(caplog.records) == 1 and r"'keep\nalive'" in caplog.text and "secret" not in caplog.text
        assert chat(scripted, **neutral).status_code == 200 and len(caplog.records) == 1
        assert chat(scripted, **{f"field{number}": 1 for number in range(1000)}).status_code == 200
    assert len(caplog.records) == fields.MAX_LOGGED_FIELDS
    assert chat(scripted, repeat_penalty=1.1).json()["error"]["param"] == "repeat_penalty"


def test_past_turns_may_have_thinking_refusals_and_empty_results():
    parts = [
        {"type": "thinking", "thinking": "First.", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Second."}]},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "text", "text": "Hm.", "cache_control": {"type": "ephemeral"}},
        {"type": "refusal", "refusal": "No."},
    ]
    messages = [
        *HELLO,
        {"role": "assistant", "content": parts, "tool_calls": [{"id": "abcdefghi", "function": {"name": "get_time"}}]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": None},
        {"role": "assistant", "content": None, "refusal": "Never."},
        *HELLO,
    ]
    template = "{% if tools %}<tool_call>{% endif %}{{ messages | tojson }}"
    with scripted_frontends(smollm2_config(), chat_template=template) as served:
        served.dispatcher.script = [EOS]
        assert chat(served, messages=messages).status_code == 200
        _, thought, result, refused, _ = json.loads(last_prompt(served))
    assert (thought["reasoning"], thought["content"]) == ("First.\nSecond.", "Hm.\nNo.")
    assert (result["content"], refused["content"]) == ("", "Never.")


def test_a_reasoning_effort_of_none_turns_thinking_off(scripted):
    scripted.dispatcher.script = [EOS]
    for effort in ("none", "low"):
        chat(scripted, reasoning_effort=effort)
        assert ("<think></think>" in last_prompt(scripted)) == (effort == "none")


def test_legacy_functions_are_answered_with_a_function_call(scripted):
    say(scripted, CALL)
    request = {"functions": [WEATHER["function"]], "function_call": "auto"}
    (choice,) = ChatCompletion.model_validate_json(chat(scripted, **request).text, strict=True).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, choice.message.tool_calls) == ("function_call", "get_weather", None)
    chunks = [
        ChatCompletionChunk.model_validate(each).choices[0] for each in events(chat(scripted, stream=True, **request))
    ]
    pieces = [chunk.delta.function_call for chunk in chunks if chunk.delta.function_call]
    assert (pieces[0].name, chunks[-1].finish_reason) == ("get_weather", "function_call")
    assert json.loads("".join(piece.arguments for piece in pieces)) == json.loads(call.arguments) == {"city": "Oslo"}

    result = {"role": "function", "name": "get_weather", "content": "Rain"}
    chat(scripted, messages=[*HELLO, choice.message.to_dict(), result], **request)
    assert '{"city": "Oslo"}' in last_prompt(scripted) and "tool\nRain" in last_prompt(scripted)


def test_only_the_allowed_tools_can_be_called(scripted):
    scripted.dispatcher.script = [EOS]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    chat(scripted, tools=[WEATHER, CLOCK], tool_choice=choice)
    flat = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
    flat_choice = {"type": "allowed_tools", "mode": "required", "tools": flat[1:]}
    scripted.http.post("/v1/responses", json={"input": "hello", "tools": flat, "tool_choice": flat_choice})
    first, second = (job.sampling.grammar for job in scripted.dispatcher.jobs)
    assert first == second and "get_time" in first and "get_weather" not in first
    assert chat(scripted, tools=[WEATHER], tool_choice=choice).json()["error"]["param"] == "tool_choice"


@pytest.mark.parametrize(
    ("method", "path", "status", "words"),
    [
        ("POST", "/v1/files", 404, "'/v1/files' is not offered; /openapi.json"),
        ("POST", "/v1/messages/batches", 404, "not_found_error"),
        ("POST", "/chat/completions", 404, "the route is /v1/chat/completions"),
        ("POST", "/v1/v1/messages", 404, "the route is /v1/messages"),
        ("POST", "/v1/responses/compact", 405, "POST is not offered"),
        ("OPTIONS", "/v1/chat/completions", 405, "--allowed-origins"),
    ],
)
def test_a_route_that_we_lack_says_so(scripted, method, path, status, words):
    response = scripted.http.request(method, path)
    assert (response.status_code, words in response.text) == (status, True)


@pytest.mark.parametrize("is_asleep", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_stream_that_is_admitted_or_wakes_its_model_is_kept_alive(scripted, monkeypatch, path, is_asleep):
    monkeypatch.setattr(streaming, "TICK_S", 0.005)
    [inference] = scripted.frontends.models._loaded.values()
    monkeypatch.setattr(inference, "deployment", replace(inference.deployment, is_asleep=is_asleep))
    scripted.dispatcher.worker = None if is_asleep else "prefill-0"
    with scripted.http.stream("POST", path, json=body_for(path, stream=True)) as response:
        lines = response.iter_lines()
        assert response.status_code == 200
        assert ("event: ping" if path == "/v1/messages" else ": keep-alive") in lines
        (generation,) = scripted.dispatcher.open.values()
        scripted.loop.call_soon_threadsafe(generation.push, Output(0, Token(WORD), "length"))
        assert '" two"' in "".join(lines)


@pytest.mark.parametrize("path", PATHS)
def test_a_stream_that_times_out_in_the_queue_gets_a_real_status(scripted, monkeypatch, path):
    monkeypatch.setattr(streaming, "TICK_S", 0.001)
    asked, admitted = [], streaming.ReplyStream.admitted.fget
    monkeypatch.setattr(streaming.ReplyStream, "admitted", property(lambda reply: asked.append(1) or admitted(reply)))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(scripted.http.post, path, json=body_for(path, stream=True))
        wait_until(lambda: len(asked) > 2 * streaming.KEEP_ALIVE_TICKS)
        (generation,) = scripted.dispatcher.open.values()
        scripted.loop.call_soon_threadsafe(generation.fail, RequestError("queue_timeout", "why"))
        response = waiting.result()
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
