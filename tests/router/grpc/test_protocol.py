"""The gRPC frontend over a scripted dispatcher: what each field, failure and setting does."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import fields
from typing import get_args

import grpc
import pytest
from clusterctl_api.v1 import admin_pb2, trailers
from clusterctl_api.v1 import inference_pb2 as pb
from clusterctl_api.v1.admin_pb2_grpc import AdminStub
from clusterctl_api.v1.inference_pb2_grpc import InferenceStub
from grpc import StatusCode
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha import reflection_pb2

import router.route
from clusterctl import Client, RequestError, UsageError
from clusterctl.sdk.replies import Route
from llm_engine.spec.errors import ErrorCode, StartError
from llm_engine.spec.sampling import Output, Token
from llm_engine.text.limits import MAX_BODY_BYTES
from router.frontend.grpc.calls import STATUS_CODES
from tests.support.clusters import wait_until
from tests.support.frontends import scripted_frontends
from tests.support.text_models import HERMES_TEMPLATE, WEATHER, smollm2_config

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING
QUESTION = [{"role": "user", "content": "Weather in Oslo?"}]
END = 2


def address(served):
    return f"127.0.0.1:{served.frontends.grpc_port}"


def open_channel(served):
    return grpc.insecure_channel(address(served), [("grpc.enable_http_proxy", 0)])


def failure(call):
    with pytest.raises(grpc.RpcError) as raised:
        call()
    return raised.value.code(), dict(raised.value.trailing_metadata())


@pytest.fixture(scope="module")
def _served():
    with scripted_frontends(smollm2_config(), chat_template=HERMES_TEMPLATE) as served:
        yield served


@pytest.fixture
def served(_served):
    _served.dispatcher.reset()
    _served.dispatcher.script = [END]
    return _served


@pytest.fixture
def channel(served):
    with open_channel(served) as channel:
        yield channel


@pytest.fixture
def client(served):
    with Client(address(served), timeout_s=60) as client:
        yield client


def test_the_proto_has_every_route_field_and_error():
    for route in (router.route.Route, Route):
        assert set(pb.Route.DESCRIPTOR.fields_by_name) == {field.name for field in fields(route)}
    assert set(STATUS_CODES) == set(get_args(ErrorCode))


def test_reasoning_and_tool_calls_come_apart_from_the_text(served, client):
    call = '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>'
    served.dispatcher.script = [*client.tokenize(f"<think>Look it up.</think>One moment.{call}"), END]
    reply = client.chat(QUESTION, tools=[WEATHER])
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Look it up.", "One moment.", "tool_calls")
    (made,) = reply.tool_calls
    assert (made.name, json.loads(made.arguments), bool(made.id)) == ("get_weather", {"city": "Oslo"}, True)


def test_each_token_is_a_message_and_only_the_last_has_usage(served, client):
    served.dispatcher.script = client.tokenize("one two three four")
    deltas = list(client.stream("Count:", n=2, stop=" three"))
    assert [(delta.index, delta.text) for delta in deltas if delta.index] == [(1, "one"), (1, " two"), (1, "")]
    assert [(delta.finish_reason, delta.stop_reason) for delta in deltas if delta.route] == [("stop", " three")] * 2
    assert [delta.usage and delta.usage.completion_tokens for delta in deltas] == [None] * 5 + [6]


def test_the_deadline_and_the_label_go_with_the_job(served, channel):
    request = pb.GenerateRequest(text="a")
    (response,) = InferenceStub(channel).Generate(request, timeout=100, metadata=[("x-request-id", "mine")])
    (job,) = served.dispatcher.jobs
    assert (job.id, job.label, 40 < job.timeout_s < 102) == (response.request_id, "mine", True)


def chat_with(**settings):
    return {"chat": {"messages": [{"role": "user", "content": "a"}], **settings}}


@pytest.mark.parametrize(
    ("message", "code", "param"),
    [
        ({}, "invalid_request", "prompt"),
        ({"text": ""}, "invalid_request", "prompt"),
        ({"token_ids": {}}, "invalid_request", "prompt"),
        ({"token_ids": {"ids": [-1]}}, "invalid_request", "prompt"),
        ({"token_ids": {"ids": [5] * 8193}}, "context_length_exceeded", "prompt"),
        ({"text": "a", "model": "\N{SNOWMAN}" * 5000}, "model_not_found", "model"),
        ({"text": "a", "sampling": {"temperature": float("nan")}}, "invalid_request", "temperature"),
        ({"text": "a", "sampling": {"n": 0}}, "invalid_request", "n"),
        ({"text": "a", "sampling": {"logit_bias": {49152: 1}}}, "invalid_request", "logit_bias"),
        ({"text": "a", "sampling": {"structured_outputs": {}}}, "invalid_request", "structured_outputs"),
        ({"chat": {}}, "invalid_request", "messages"),
        ({"chat": {"messages": [{"content": "a"}]}}, "invalid_request", "messages[0].role"),
        ({"chat": {"messages": [{}] * 5000}}, "invalid_request", "messages"),
        (chat_with(template_kwargs_json="[]"), "invalid_request", "template_kwargs_json"),
        (chat_with(tools=[{"name": "a", "parameters_json": "{"}]), "invalid_request", "parameters_json"),
        (chat_with(tools=[{"name": "a", "parameters_json": "[" * 10**5}]), "invalid_request", "parameters_json"),
        (chat_with(template_kwargs_json="[]" * 2**19), "request_too_large", "chat"),
        (chat_with(tool_name="absent"), "invalid_request", "tool_choice"),
    ],
)
def test_a_bad_request_is_refused_by_name_before_any_worker_sees_it(served, channel, message, code, param):
    status, trailing = failure(lambda: list(InferenceStub(channel).Generate(pb.GenerateRequest(**message))))
    assert (status, trailing) == (STATUS_CODES[code], {trailers.ERROR_CODE: code, trailers.ERROR_PARAM: param})
    assert not served.dispatcher.jobs


def test_a_refusal_is_logged_once_and_without_the_prompt(channel, caplog):
    caplog.set_level("INFO", "clusterctl.requests")
    stub, label = InferenceStub(channel), [("x-request-id", "mine")]
    failure(lambda: list(stub.Generate(pb.GenerateRequest(text="secret", model="other"), metadata=label)))
    failure(lambda: list(stub.Generate(pb.GenerateRequest(text="secret", sampling={"n": 0}), metadata=label)))
    lines = [(line["label"], line["error"]) for line in map(json.loads, caplog.messages)]
    assert (lines, "secret" in caplog.text) == ([("mine", "model_not_found"), ("mine", "invalid_request")], False)


def test_a_field_of_a_later_version_is_refused_and_not_ignored(channel):
    request = pb.GenerateRequest(text="a")
    request.sampling.MergeFromString(b"\xf8\x07\x01")  # field 127 = 1
    assert failure(lambda: list(InferenceStub(channel).Generate(request)))[0] == StatusCode.INVALID_ARGUMENT


def test_bytes_that_are_no_message_are_an_invalid_request_to_every_method(channel, caplog):
    files = (pb, admin_pb2, health_pb2, reflection_pb2)
    services = [service for file in files for service in file.DESCRIPTOR.services_by_name.values()]
    for path in (f"/{service.full_name}/{method.name}" for service in services for method in service.methods):
        status, trailing = failure(lambda path=path: list(channel.unary_stream(path)(b"\x0a\xff\xff")))
        assert (status, trailing) == (StatusCode.INVALID_ARGUMENT, {trailers.ERROR_CODE: "invalid_request"}), path
    not_utf8 = channel.unary_stream("/clusterctl.v1.Inference/Generate")(b"\x0a\x01\xff")
    assert failure(lambda: list(not_utf8))[0] == StatusCode.INVALID_ARGUMENT
    assert failure(lambda: channel.unary_unary("/clusterctl.v1.Inference/Absent")(b""))[0] == StatusCode.UNIMPLEMENTED
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_message_over_the_size_limit_is_refused(client):
    with pytest.raises(RequestError) as refusal:
        client.generate("a" * MAX_BODY_BYTES)
    assert refusal.value.code == "request_too_large"
    assert client.generate("a").finish_reason == "stop"


def test_overload_says_when_to_retry(served, channel):
    served.dispatcher.room, served.dispatcher.refusal = 0, RequestError("overloaded", "full")
    status, trailing = failure(lambda: list(InferenceStub(channel).Generate(pb.GenerateRequest(text="a"))))
    assert (status, trailing[trailers.RETRY_AFTER]) == (StatusCode.RESOURCE_EXHAUSTED, "1")


@pytest.mark.parametrize(
    ("error", "code"),
    [(RequestError("non_finite_logits", "NaN"), "non_finite_logits"), (Output(99, Token(102), None), "internal_error")],
)
def test_a_failure_in_mid_stream_comes_after_the_tokens_before_it(served, client, error, code):
    served.dispatcher.script = [100, 101, error]
    received = []
    with pytest.raises(RequestError) as raised:
        received.extend(delta.token_ids for delta in client.stream("a"))
    assert (received, raised.value.code) == ([[100], [101]], code)
    wait_until(lambda: not served.dispatcher.open)


@pytest.mark.slow
def test_a_client_that_hangs_up_in_mid_write_is_no_error(served, client, caplog):
    served.dispatcher.script = [100] * 500
    for _ in range(20):
        stream = client.stream("a", n=8)
        next(stream)
        stream.close()
        wait_until(lambda: not served.dispatcher.open)
    client.model()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_health_follows_the_dispatcher_and_shows_degradation(served, channel):
    health = HealthStub(channel)

    def states():
        services = ("", "clusterctl.v1.Inference", "intact", "clusterctl.v1.Admin")
        return [health.Check(HealthCheckRequest(service=service)).status == SERVING for service in services]

    assert states() == [True, True, True, True]
    served.dispatcher.degraded = ["the store is down"]
    assert states() == [True, True, False, True]
    served.dispatcher.ready = False
    assert states() == [False, False, False, True]
    assert failure(lambda: health.Check(HealthCheckRequest(service="other")))[0] == StatusCode.NOT_FOUND


def test_a_shutdown_fails_health_first_and_then_ends_what_is_open():
    with scripted_frontends(smollm2_config()) as served:
        channel, client = open_channel(served), Client(address(served))
        watch = HealthStub(channel).Watch(HealthCheckRequest())
        assert next(watch).status == SERVING
        served.frontends.fail_readiness()
        assert next(watch).status == NOT_SERVING
        served.dispatcher.script = [100]
        stream = client.stream("a")
        assert next(stream).token_ids == [100]
    with channel, client, pytest.raises(RequestError) as ended:
        next(stream)
    assert (ended.value.code, served.dispatcher.open) == ("unavailable", {})


def test_a_port_that_another_frontend_listens_on_is_refused(served):
    with (
        pytest.raises(StartError, match="--grpc-port"),
        scripted_frontends(smollm2_config(), grpc_port=served.frontends.grpc_port),
    ):
        pass


def test_a_client_takes_no_proxy_to_loopback(served):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = os.environ | dict.fromkeys(("grpc_proxy", "https_proxy", "http_proxy"), url) | {"no_proxy": ""}
        program = f"from clusterctl import Client; Client('{address(served)}', timeout_s=60).model()"
        subprocess.run([sys.executable, "-c", program], env=env, check=True)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_every_call_checks_its_key():
    settings = {"api_keys": ("user",), "admin_keys": ("root",)}
    with scripted_frontends(smollm2_config(), **settings) as served, open_channel(served) as channel:

        def status(method, key):
            call = channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")
            return failure(lambda: list(call(b"", metadata=[("authorization", f"Bearer {key}")] if key else [])))[0]

        admin = admin_pb2.DESCRIPTOR.services_by_name["Admin"].methods
        for method in (*pb.DESCRIPTOR.services_by_name["Inference"].methods, *admin):
            assert [status(method, key) for key in (None, "use")] == [StatusCode.UNAUTHENTICATED] * 2, method.name
        for method in admin:
            # test_request_list.py shows that the calls on requests reach only the key's own.
            takes_any_key = method.name.startswith("Get") or method.name.endswith(("ListModels", "Requests"))
            assert takes_any_key or status(method, "user") == StatusCode.PERMISSION_DENIED
        for key in ("user", "root"):
            with Client(address(served), api_key=key) as client:
                assert client.model().vocab_size == 49152
        assert HealthStub(channel).Check(HealthCheckRequest()).status == SERVING


def test_a_cluster_without_api_keys_still_guards_its_changes(channel):
    status, _ = failure(lambda: AdminStub(channel).ClearCache(admin_pb2.ClearCacheRequest()))
    assert status == StatusCode.PERMISSION_DENIED


def certificate(folder, name, *options):
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    subprocess.run(
        [*command, "-subj", f"/CN={name}", "-out", cert, "-keyout", key, *options], check=True, capture_output=True
    )
    return str(cert), str(key)


@pytest.mark.parametrize("names", ["DNS:*.example.test,IP:127.0.0.1", "DNS:llm.example.test"])
def test_tls_serves_those_who_trust_the_certificate(tmp_path, names):
    authority, authority_key = certificate(tmp_path, "authority")
    stranger, _ = certificate(tmp_path, "stranger", "-addext", f"subjectAltName={names}")
    signed = ("-CA", authority, "-CAkey", authority_key, "-addext", "basicConstraints=CA:FALSE")
    cert, key = certificate(tmp_path, "server", *signed, "-addext", f"subjectAltName={names}")
    with scripted_frontends(smollm2_config(), tls_cert=cert, tls_key=key) as served:

        def reaches(trusted):
            with Client(address(served), tls_cert=trusted) as client:
                try:
                    return client.model().has_chat_template
                except RequestError as error:
                    return error.code

        assert [reaches(cert), reaches(stranger), reaches(None)] == [True, "unavailable", "unavailable"]
        assert reaches(authority) == (True if "IP" in names else "unavailable")
        with pytest.raises(UsageError, match="holds no certificate"):
            reaches(key)
