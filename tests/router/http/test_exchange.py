"""Statuses, limits, hang-ups and slow readers."""

import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPResponse

import pytest

from llm_engine.spec.errors import RequestError, StartError
from llm_engine.text import limits
from llm_engine.text.tokenizer import Tokenizer
from router.frontend.http import exchange, server
from tests.support.clusters import wait_until
from tests.support.frontends import events, scripted_frontends
from tests.support.text_models import smollm2_config

HELLO = [{"role": "user", "content": "hello"}]
WORD, EOS = 827, 2


def complete(served, headers=None, **body):
    return served.http.post("/v1/completions", json={"prompt": "one"} | body, headers=headers)


def connect(served):
    return socket.create_connection(("127.0.0.1", served.frontends.http_port), timeout=60)


def post_and_read_nothing(served, **body):
    connection, data = connect(served), json.dumps({"prompt": "one"} | body).encode()
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (len(data), data)
    )
    return connection


def nested(depth):
    return '{"items":' * depth + "{}" + "}" * depth


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("code", "status"), [("queue_timeout", 429), ("deadline_exceeded", 504), ("non_finite_logits", 500)]
)
def test_a_failure_before_the_first_token_is_a_status(scripted, stream, code, status):
    scripted.dispatcher.script = [RequestError(code, "why")]
    response = complete(scripted, stream=stream)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("prompt", ["one", ["one", "two"]])
def test_a_failure_after_a_stream_began_is_its_last_event(scripted, prompt):
    scripted.dispatcher.script = [WORD, RequestError("request_kills_workers", "why")]
    first, *_, last = events(complete(scripted, prompt=prompt, stream=True, stream_options={"include_usage": True}))
    assert first["choices"][0]["text"] == " two"
    assert last == {"error": {"message": "why", "type": "server_error", "param": None, "code": "request_kills_workers"}}
    wait_until(lambda: not scripted.dispatcher.open)


@pytest.mark.parametrize(("code", "status"), [("overloaded", 429), ("shutting_down", 503)])
def test_a_refusal_says_when_to_retry_and_costs_no_tokenizing(scripted, monkeypatch, code, status):
    monkeypatch.delattr(Tokenizer, "encode")
    scripted.dispatcher.room, scripted.dispatcher.refusal = 0, RequestError(code, "full")
    response = complete(scripted, stream=True)
    assert (response.status_code, response.headers["retry-after"]) == (status, "1")


def test_a_list_of_prompts_is_admitted_whole_or_not_at_all(scripted):
    scripted.dispatcher.room, scripted.dispatcher.refusal = 2, RequestError("overloaded", "full")
    assert complete(scripted, prompt=["a", "b", "c"]).status_code == 429
    assert not scripted.dispatcher.open


def test_a_bug_is_a_500_that_tells_nothing_of_the_code(scripted, monkeypatch):
    monkeypatch.delattr(Tokenizer, "encode")
    response = complete(scripted)
    assert (response.status_code, response.json()["error"]["code"]) == (500, "internal_error")
    assert "encode" not in response.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[], [WORD]], ids=["queued", "running"])
def test_a_client_that_hangs_up_cancels_its_request(scripted, stream, script):
    scripted.dispatcher.script = script
    with post_and_read_nothing(scripted, prompt=["one", "two"], stream=stream):
        wait_until(lambda: len(scripted.dispatcher.open) == 2)
    wait_until(lambda: not scripted.dispatcher.open)


def test_what_a_client_does_not_read_stays_where_the_dispatcher_can_see_it(scripted):
    scripted.dispatcher.script = [WORD] * 8000
    with post_and_read_nothing(scripted, n=16, max_tokens=8000, stream=True) as connection:
        connection.recv(1)
        (generation,) = scripted.dispatcher.open.values()
        # The event loop is free again once the socket is full.
        assert complete(scripted, max_tokens=2).json()["choices"][0]["text"] == " two two"
        assert generation.backed_up
    wait_until(lambda: not scripted.dispatcher.open)


def test_other_requests_go_on_while_a_huge_prompt_is_tokenized(scripted, monkeypatch):
    encode, began, may_end = Tokenizer.encode, threading.Event(), threading.Event()

    def slow(tokenizer, text, add_special_tokens):
        if text == "huge":
            began.set()
            may_end.wait(120)
        return encode(tokenizer, text, add_special_tokens)

    monkeypatch.setattr(Tokenizer, "encode", slow)
    scripted.dispatcher.script = [WORD, EOS]
    with ThreadPoolExecutor() as pool:
        huge = pool.submit(complete, scripted, prompt="huge")
        assert began.wait(120)
        assert len(events(complete(scripted, stream=True))) == 2
        assert not huge.done()
        may_end.set()
        assert huge.result().status_code == 200


def test_a_request_id_is_echoed_and_becomes_the_label(scripted, caplog):
    scripted.dispatcher.script = [EOS]
    for stream in (False, True):
        assert complete(scripted, {"X-Request-Id": "mine"}, stream=stream).headers["x-request-id"] == "mine"
    response = complete(scripted, cache_salt="tenant", priority=-3)
    first, second, third = scripted.dispatcher.jobs
    assert (first.label, second.label, third.label) == ("mine", "mine", None)
    assert first.id != second.id
    assert (response.headers["x-request-id"], third.cache_salt, third.priority) == (third.id, "tenant", -3)


@pytest.mark.parametrize(
    "body", [{"prompt": "secret " * 9000}, {"n": "secret"}, {"suffix": "secret"}, {"model": "secret"}]
)
def test_a_refusal_is_one_log_line_without_the_clients_text(scripted, caplog, body):
    with caplog.at_level(logging.INFO, "clusterctl.requests"):
        refused = complete(scripted, {"X-Request-Id": 'a"}\tb'}, **body)
    assert refused.headers["x-request-id"] == 'a"}\tb'
    (line,) = [json.loads(record.message) for record in caplog.records if record.name == "clusterctl.requests"]
    assert (line["label"], line["error"]) == ('a"}\tb', refused.json()["error"]["code"])
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({"prompt": "a", "truncate_prompt_tokens": 5}, "truncate_prompt_tokens", "not supported"),
        ({"prompt": "a", "guided_choice": ["b"]}, "guided_choice", "use structured_outputs"),
        ({"prompt": "a", "best_of": 3}, "best_of", "not supported"),
        ({"prompt": "a", "suffix": "z"}, "suffix", "not supported"),
        ({"prompt": "a", "use_beam_search": True}, "use_beam_search", ""),
        ({"prompt": "a", "n": limits.MAX_SAMPLES + 1}, "n", "128"),
        ({"prompt": ["a"] * (limits.MAX_PROMPTS + 1)}, "prompt", "128"),
        ({"prompt": ["a"] * 100, "n": 100}, "n", "512"),
        ({"prompt": [5] * 8000, "n": 100, "prompt_logprobs": 20}, "prompt", "4,194,304"),
        ({"prompt": ["a", 5]}, "prompt", "mixes"),
        ({"prompt": [5, "a"]}, "prompt", "token id"),
        ({"prompt": "a", "stop": ["x"] * (limits.MAX_STOP_STRINGS + 1)}, "stop", "32"),
        ({"prompt": "a", "logit_bias": {"x": 1}}, "logit_bias", ""),
        ({"prompt": "a", "structured_outputs": {"regex": "a" * 200_000}}, None, "131,072"),
        ({"prompt": "a", "structured_outputs": {"regex": "("}}, None, "not valid"),
        ({"prompt": "a", "structured_outputs": {"json": json.loads(nested(64))}}, "schema", "64 levels"),
        ({"prompt": "a", "response_format": {"type": "json_schema"}}, "response_format.json_schema", ""),
        ({"prompt": None}, "prompt", "required"),
        ({"messages": HELLO, "web_search_options": {}}, "web_search_options", "not supported"),
        ({"messages": HELLO, "modalities": ["audio"]}, "modalities[0]", "audio"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type", "image"),
        ({"messages": HELLO, "chat_template_kwargs": json.loads(nested(64))}, "chat_template_kwargs", "64 levels"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_what_is_unsupported_or_over_a_limit_is_refused_by_name(scripted, body, param, message):
    response = scripted.http.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert message in error["message"]
    assert not scripted.dispatcher.jobs


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b"[]", "Expected `object`"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (rb'{"prompt": "a", "structured_outputs": {"json": "{\"const\": \"\\ud800\"}"}}', "surrogate"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "out of range"),
        (b'{"prompt": "a", "seed": %b}' % (b"9" * 5000), "out of range"),
        (b'{"prompt": "a", "metadata": %b}' % nested(100_000).encode(), "64 levels"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_malformed_body_is_a_400(scripted, body, message):
    response = scripted.http.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_harmless_fields_a_bom_and_a_null_for_what_is_unsupported_are_accepted(scripted):
    scripted.dispatcher.script = [EOS]
    body = {"messages": HELLO, "user": "u", "metadata": {"a": "b"}, "store": True, "audio": None, "functions": None}
    response = scripted.http.post("/v1/chat/completions", content=json.dumps(body, indent=2).encode("utf-8-sig"))
    assert response.status_code == 200


def test_a_body_over_the_limit_is_refused_unread(scripted):
    with connect(scripted) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9000000\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"
    chunked = scripted.http.post("/tokenize", content=iter([b" " * 2**20] * 9))
    assert (chunked.status_code, chunked.json()["error"]["code"]) == (413, "request_too_large")


def test_a_body_that_never_comes_times_out(scripted, monkeypatch):
    monkeypatch.setattr(exchange, "BODY_TIMEOUT_S", 0.05)
    with connect(scripted) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("sent", [b"", b"GET /live HTTP/1.1\r\nhost"])
def test_a_connection_whose_headers_never_come_is_closed(scripted, monkeypatch, sent):
    monkeypatch.setattr(server, "HEAD_TIMEOUT_S", 0.05)
    with connect(scripted) as connection, suppress(ConnectionError):
        connection.sendall(sent)
        assert connection.recv(1) == b""


def test_a_body_of_countless_parts_is_refused_unparsed(scripted):
    response = complete(scripted, metadata={"parts": [[]] * limits.MAX_JSON_PARTS})
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


def test_the_limit_on_headers_starts_again_with_each_request(scripted):
    for _ in range(3):
        assert scripted.http.get("/live", headers={"padding": "x" * 60_000}).status_code == 200


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"GET /live HTTP/1.1\r\npadding: ".ljust(64 * 1024, b"x"), "over the limit of 65,536 bytes"),
        (b"GET /live?".ljust(64 * 1024, b"x"), "over the limit of 65,536 bytes"),
        (b"hello\r\n\r\n", "not valid HTTP"),
        (b"POST /tokenize HTTP/1.1\r\ncontent-length: many\r\n\r\n", "not valid HTTP"),
    ],
    ids=["long header", "long URL", "no request line", "bad length"],
)
def test_a_head_that_cannot_be_read_gets_the_error_body(scripted, sent, cause):
    with connect(scripted) as connection:
        connection.sendall(sent)
        response = HTTPResponse(connection)
        response.begin()
        error = json.load(response)["error"]
    assert (response.status, response.headers["content-type"]) == (400, "application/json")
    assert (error["code"], cause in error["message"]) == ("invalid_request", True)


def test_a_wrong_route_method_or_model_has_an_error_body(scripted):
    wrong = scripted.http.get("/v1/nothing"), scripted.http.get("/v1/completions"), complete(scripted, model="other")
    found = [(response.status_code, response.json()["error"]["code"]) for response in wrong]
    assert found == [(404, "invalid_request"), (405, "invalid_request"), (404, "model_not_found")]


def test_readiness_follows_the_dispatcher_and_then_the_shutdown():
    def health():
        ready, alias = served.http.get("/ready"), served.http.get("/health")
        assert (ready.json(), served.http.get("/live").status_code) == (alias.json(), 200)
        return ready.status_code, ready.json()["status"], ready.json()["degraded"]

    with scripted_frontends(smollm2_config()) as served:
        assert health() == (200, "ready", [])
        served.dispatcher.degraded = ["the store is down"]
        assert health() == (200, "degraded", ["the store is down"])
        served.dispatcher.ready, served.dispatcher.degraded = False, []
        assert health() == (503, "not_ready", [])
        served.dispatcher.ready, served.dispatcher.script = True, [EOS]
        served.loop.call_soon_threadsafe(served.frontends.fail_readiness)
        assert health() == (503, "not_ready", [])
        assert complete(served).status_code == 200


def test_closing_ends_open_requests_and_frees_the_port():
    with scripted_frontends(smollm2_config()) as served:
        port = served.frontends.http_port
        connection = post_and_read_nothing(served)
        wait_until(lambda: served.dispatcher.open)
        with pytest.raises(StartError, match="--http-port"), scripted_frontends(smollm2_config(), http_port=port):
            pass
    with connection, suppress(ConnectionResetError):
        assert connection.recv(1) == b""
    assert not served.dispatcher.open
    with scripted_frontends(smollm2_config(), http_port=port) as again:
        assert again.http.get("/live").status_code == 200
