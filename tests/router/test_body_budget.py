"""The bodies in flight share one budget over HTTP and gRPC, and connections that send nothing take none of it."""

import gc
import json
import socket
import threading
from contextlib import ExitStack, suppress

import grpc
import pytest
from clusterctl_api.v1 import inference_pb2 as pb
from clusterctl_api.v1.inference_pb2_grpc import InferenceStub

from llm_engine.spec.errors import RequestError
from router.frontend import body_budget
from router.frontend.client_call import ClientCall
from router.frontend.grpc import reads
from router.frontend.http import server
from tests.support.clusters import wait_until
from tests.support.frontends import scripted_frontends
from tests.support.text_models import smollm2_config

BUDGET_BYTES, LARGE_BYTES = 2_500_000, 1_000_000
SMALL = {"prompt": "one"}
LARGE = SMALL | {"user": "x" * LARGE_BYTES}


@pytest.fixture(scope="module")
def _served():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body_budget, "BUDGET_BYTES", BUDGET_BYTES)
        with scripted_frontends(smollm2_config()) as served:
            yield served


@pytest.fixture
def served(_served):
    _served.dispatcher.reset()
    yield _served
    wait_until(lambda: free_bytes(_served) == BUDGET_BYTES)


@pytest.fixture
def channel(served):
    with grpc.insecure_channel(f"127.0.0.1:{served.frontends.grpc_port}") as channel:
        yield channel


def begin_post(served, declared_bytes, sent=b"", path=b"/tokenize"):
    connection = socket.create_connection(("127.0.0.1", served.frontends.http_port), timeout=60)
    connection.sendall(b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (path, declared_bytes, sent))
    return connection


def free_bytes(served):
    return served.frontends._grpc._bodies.free_bytes


def status_of(served, body):
    return served.http.post("/tokenize", json=body).status_code


def test_a_length_that_is_only_declared_takes_nothing(served):
    with ExitStack() as idle:
        for _ in range(20):
            idle.enter_context(begin_post(served, LARGE_BYTES))
        assert status_of(served, LARGE) == 200


def test_a_body_in_flight_keeps_out_large_requests_of_both_protocols_but_no_small_one(served, channel):
    stub, body = InferenceStub(channel), json.dumps(LARGE).encode()
    with begin_post(served, len(body), body[:-1]) as unfinished:
        wait_until(lambda: free_bytes(served) == BUDGET_BYTES - len(body) + 1)
        with begin_post(served, LARGE_BYTES) as unsent:
            assert unsent.recv(12) == b"HTTP/1.1 429"
        chunked = served.http.post("/tokenize", content=iter([body]))
        assert (chunked.json()["error"]["code"], chunked.headers["retry-after"]) == ("overloaded", "1")
        with pytest.raises(grpc.RpcError, match="too many large requests") as refused:
            stub.Tokenize(pb.TokenizeRequest(text=LARGE["user"]))
        assert refused.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert status_of(served, SMALL) == 200 and stub.Tokenize(pb.TokenizeRequest(text="one")).token_ids
        unfinished.sendall(body[-1:])
        assert unfinished.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: status_of(served, LARGE) == 200)


def test_a_body_counts_while_its_request_waits_and_until_its_client_hangs_up(served):
    body = json.dumps(LARGE).encode()
    with begin_post(served, len(body), body, b"/v1/completions"):
        wait_until(lambda: served.dispatcher.open)
        assert status_of(served, LARGE) == 429
    wait_until(lambda: status_of(served, LARGE) == 200)


def test_a_stored_conversation_counts_as_part_of_the_body_that_follows_it(served):
    served.dispatcher.script = [827, 2]
    large = {"input": [{"role": "user", "content": "a", "id": "x" * LARGE_BYTES}]}
    body = {"input": "more", "previous_response_id": served.http.post("/v1/responses", json=large).json()["id"]}
    assert served.http.post("/v1/responses", json=body).status_code == 200
    with begin_post(served, LARGE_BYTES + 1, b" " * LARGE_BYTES):
        wait_until(lambda: free_bytes(served) == BUDGET_BYTES - LARGE_BYTES)
        assert served.http.post("/v1/responses", json=body).status_code == 429


def test_a_refused_grpc_message_does_not_wait_for_the_garbage_collector(channel):
    gc.collect()
    gc.disable()
    try:
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            InferenceStub(channel).Embed(pb.EmbedRequest(model="other"))
        wait_until(lambda: not any(type(each) is ClientCall for each in gc.get_objects()), timeout_s=30)
    finally:
        gc.enable()


def test_a_refused_body_that_never_ends_loses_its_connection(served, monkeypatch):
    monkeypatch.setattr(server, "HEAD_TIMEOUT_S", 0.5)
    with begin_post(served, 2 * BUDGET_BYTES) as connection, suppress(ConnectionError):
        assert connection.recv(12) == b"HTTP/1.1 429"
        connection.sendall(b"more")
        while connection.recv(1024):
            pass


def test_grpc_calls_that_send_nothing_give_way_to_others(channel, monkeypatch):
    monkeypatch.setattr(reads, "READS_AT_ONCE", 1)
    monkeypatch.setattr(reads, "TICK_S", 0.03)
    done = threading.Event()
    tokenize = channel.stream_unary("/clusterctl.v1.Inference/Tokenize")
    idle = [tokenize.future(iter(done.wait, True)) for _ in range(30)]
    try:
        wait_until(lambda: any(call.done() for call in idle))
        assert {call.code() for call in idle if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert InferenceStub(channel).Tokenize(pb.TokenizeRequest(text="one")).token_ids
        assert sum(call.done() for call in idle) < len(idle) - 1, "it waited for the turn of each of them"
    finally:
        done.set()
    wait_until(lambda: all(call.done() for call in idle))
    assert grpc.StatusCode.INVALID_ARGUMENT in {call.code() for call in idle}, "a call without a message is malformed"


def test_many_bodies_of_one_tenant_leave_room_for_another():
    budget = body_budget.BodyBudget()
    whole_bytes = budget.free_bytes
    with ExitStack() as held:
        with pytest.raises(RequestError, match="too many large requests"):
            for _ in range(1000):
                held.enter_context(body_budget.BodyShare(budget, "flood")).take(whole_bytes // 1000)
        held.enter_context(body_budget.BodyShare(budget, "light")).take(whole_bytes // 10)
    assert (budget.free_bytes, budget.held_bytes.total()) == (whole_bytes, 0)
