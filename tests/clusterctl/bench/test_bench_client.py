import asyncio
import threading
import time

import pytest

from clusterctl.bench.client import ClientOptions, Server, connect
from clusterctl.bench.measure import send_all
from clusterctl.bench.results import OfferedLoad
from clusterctl.bench.workloads import schedule, synthetic
from tests.support.scripted_server import scripted_server, token, whole_answer

ONE_AT_A_TIME = OfferedLoad(concurrency=1)


def send(url, count=1, load=ONE_AT_A_TIME, **options):
    async def sending():
        async with connect(Server(url, "model"), ClientOptions(**options)) as client:
            return await send_all(client, synthetic("chat", count, 10, 3), load, "salt", lambda reply: None)

    return asyncio.run(sending())


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


USAGE = {"choices": [], "usage": {"completion_tokens": 3}}


@pytest.mark.parametrize(
    "events",
    [
        [token(), token(""), token("", "length"), USAGE, b"data: [DONE]\n\n"],
        [token(), token(), token(), token("", "length") | {"usage": USAGE["usage"]}],
        [delta(role="assistant", content=""), delta(reasoning="x"), delta(content="x"), delta("length", content="x")],
        [*[delta(role="assistant", content="x")] * 3, delta("stop"), USAGE],
        [b": ping\r\n\r\n", *[b'data:{"choices":[{"text":"x"}]}\r\n\r\n'] * 3, token("", "stop")],
    ],
)
def test_three_tokens_are_three_in_each_style_of_stream(events):
    with scripted_server(lambda body: events) as (url, _):
        (reply,) = send(url)
    assert (reply.error, len(reply.token_times_s), reply.output_tokens) == (None, 3, 3)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((429, '{"error": {"message": "too\\nbusy \\u001b[2J"}}'), "HTTP 429: too busy [2J"),
        ((502, "<h1>Bad gateway</h1>"), "HTTP 502: <h1>Bad gateway</h1>"),
        ((307, ""), "HTTP 307: Temporary Redirect"),
        ([token(), {"error": {"message": "a worker died"}}], "error in the stream: a worker died"),
        ([token(), token()], "ended without a finish_reason"),
        ([token(), b'data: {"choi'], "DecodeError"),
        ([b"data: " + b"x" * 3_000_000], "LineTooLong"),
    ],
)
def test_a_failure_is_kept_with_its_cause(answer, cause):
    with scripted_server(lambda body: answer) as (url, _):
        replies = send(url, count=2)
    assert [cause in reply.error for reply in replies] == [True, True]


def test_a_silent_server_fails_by_the_timeout():
    done = threading.Event()
    with scripted_server(lambda body: done.wait(60) and []) as (url, _):
        (reply,) = send(url, timeout_s=0.05)
        done.set()
    assert reply.error == "no whole answer in 0.05 s"


def test_arrivals_keep_their_schedule_without_waiting_for_replies():
    everyone, started_s = threading.Barrier(120), time.perf_counter()  # more than a usual connection pool
    with scripted_server(lambda body: (everyone.wait(60), whole_answer(body))[1]) as (url, _):
        replies = send(url, 120, OfferedLoad(rate=400))
    assert [reply.error for reply in replies] == [None] * 120
    for reply, offset_s in zip(replies, schedule(synthetic("chat", 120), 400), strict=True):
        assert reply.sent_s >= started_s + offset_s - 1e-3


def test_a_fixed_concurrency_is_reached_and_never_passed():
    three = threading.Barrier(3)
    with scripted_server(lambda body: (three.wait(60), whole_answer(body))[1]) as (url, _):
        replies = send(url, 12, OfferedLoad(concurrency=3))
    assert max(sum(other.sent_s <= reply.sent_s < other.ended_s for other in replies) for reply in replies) == 3
    assert [reply.error for reply in replies] == [None] * 12


def test_a_plain_openai_server_gets_words_and_no_extension():
    with scripted_server() as (url, received):
        send(url, prompt_form="chat", ignore_eos=False)
    ((path, _, body),) = received
    assert (path, len(body["messages"][0]["content"].split())) == ("/v1/chat/completions", 10)
    assert set(body) == {"model", "messages", "max_tokens", "temperature", "stream", "stream_options"}
