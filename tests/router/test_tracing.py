"""Traces through OpenTelemetry's SDK and exporters, as its standard variables ask for them."""

import secrets
import socket
from contextlib import contextmanager

import pytest

from clusterctl import Client
from clusterctl.launch.tracing import trace_exporters
from llm_engine.spec.errors import StartError
from router.frontend.tracing import MAX_PROMPTS_TRACED
from tests.support.checkpoints import tiny_checkpoint
from tests.support.frontends import running_frontends
from tests.support.local_cluster import LocalCluster, wait_until
from tests.support.otlp import otlp_receiver

URL, PROTOCOL = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_PROTOCOL"
HTTP, GRPC = "otlp_proto_http", "otlp_proto_grpc"
ENDPOINT = {URL: "http://127.0.0.1:4318"}
CHAT = {"messages": [{"role": "user", "content": "zebra"}], "max_tokens": 3}
PARENT = "00f067aa0ba902b7"


@pytest.mark.parametrize(
    ("environment", "exporters"),
    [
        ({}, ()),
        ({"OTEL_SERVICE_NAME": "llm", "OTEL_EXPORTER_OTLP_ENDPOINT": " "}, ()),
        ({"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "http://127.0.0.1:4318"}, ()),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none", "OTEL_PROPAGATORS": "b3"}, ()),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "True"}, ()),
        (ENDPOINT, (HTTP,)),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, (HTTP,)),
        (ENDPOINT | {PROTOCOL: "grpc"}, (GRPC,)),
        (ENDPOINT | {PROTOCOL: "grpc", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}, (HTTP,)),
        ({URL: "http://127.0.0.1:4317"}, (GRPC,)),
        ({URL: "http://127.0.0.1:4317", PROTOCOL: "http/protobuf"}, (HTTP,)),
        (
            ENDPOINT | {"OTEL_TRACES_EXPORTER": "console, OTLP", "OTEL_TRACES_SAMPLER": "traceidratio"},
            ("console", HTTP),
        ),
    ],
)
def test_tracing_is_on_only_where_the_variables_ask_for_it(environment, exporters):
    assert tuple(exporter.name for exporter in trace_exporters(environment)) == exporters


@pytest.mark.parametrize(
    ("environment", "description"),
    [
        ({URL: "https://me:secret@otel.example/base/"}, "https://otel.example/base/v1/traces"),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://[::1]:9/in?key=secret"} | ENDPOINT, "http://[::1]:9/in"),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, "http://localhost:4318/v1/traces"),
        ({"OTEL_TRACES_EXPORTER": "otlp", PROTOCOL: "grpc"}, "localhost:4317 over gRPC, without TLS"),
        ({URL: "http://otel:4317"}, "otel:4317 over gRPC, without TLS"),
        ({URL: "otel:4317"}, "otel:4317 over gRPC, with TLS"),
        ({URL: "otel:4317", "OTEL_EXPORTER_OTLP_INSECURE": "true"}, "otel:4317 over gRPC, without TLS"),
    ],
)
def test_the_user_is_told_where_the_traces_go(environment, description):
    assert [exporter.description for exporter in trace_exporters(environment)] == [description]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        (PROTOCOL, "http/json", "'http/json'"),
        ("OTEL_TRACES_EXPORTER", "zipkin", "'zipkin'"),
        ("OTEL_PROPAGATORS", "tracecontext,b3", "'b3'"),
        ("OTEL_TRACES_SAMPLER", "ratio", "'ratio'.*traceidratio"),
        (URL, "127.0.0.1:4318", "must begin with http://"),
        (URL, "http://127.0.0.1:4318/v1/traces", "must not end with"),
        (URL, "http://127.0.0.1:port", "is not a URL"),
    ],
)
def test_a_value_that_cannot_work_is_refused_by_name(name, value, cause):
    with pytest.raises(StartError, match=f"{name}.*{cause}"):
        trace_exporters(ENDPOINT | {name: value})


@pytest.fixture(scope="module")
def local():
    with LocalCluster(tiny_checkpoint(), stores=("file",)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def receiver():
    with otlp_receiver() as running:
        yield running


@contextmanager
def traced_frontends(local, url, **variables):
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "20"} | variables
    exporters = tuple(exporter.class_path for exporter in trace_exporters(environment))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        with running_frontends(local.config, local.router, local.loop, trace_exporters=exporters) as served:
            yield served


@pytest.fixture(scope="module")
def served(local, receiver):
    with traced_frontends(local, receiver.http_url) as running:
        yield running


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{PARENT}-{flags}"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT | {"stream": True}),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": "zebra", "max_output_tokens": 3}),
    ],
)
def test_each_api_gives_a_span_with_gen_ai_attributes_and_no_text(local, served, receiver, path, body):
    trace_id, headers = new_trace()
    response = served.http.post(path, json=body | {"temperature": 0}, headers=headers)
    root, stages = receiver.trace(trace_id)
    model = local.dispatcher.deployment.name
    assert (root.name, root.parent_id, root.is_error) == (f"chat {model}", PARENT, False)
    assert [span.name for span in stages] == ["prepare", "queue", "prefill", "handoff", "decode"]
    assert root.attributes.items() >= {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": model,
        "gen_ai.request.max_tokens": 3,
        "gen_ai.response.id": response.headers["x-request-id"],
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.output_tokens": 3,
    }.items()  # fmt: skip
    assert root.attributes["gen_ai.usage.input_tokens"] > 0 and b"zebra" not in receiver.received


@pytest.mark.slow
def test_grpc_at_both_ends_with_a_service_name_of_the_users(local, receiver):
    trace_id, headers = new_trace()
    variables = {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_SERVICE_NAME": "llm", "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    with (
        traced_frontends(local, receiver.grpc_url, **variables) as served,
        Client(f"127.0.0.1:{served.frontends.grpc_port}", headers=headers) as client,
    ):
        client.generate("Hello", max_tokens=1)
    root, stages = receiver.trace(trace_id)  # The frontend sends what it has as it stops.
    assert (root.attributes["gen_ai.operation.name"], root.resource["service.name"]) == ("text_completion", "llm")
    assert [span.name for span in stages] == ["prepare", "queue", "prefill"]


@pytest.mark.slow
def test_a_refusal_is_a_span_with_its_code_and_without_its_message(served, receiver):
    trace_id, headers = new_trace()
    assert "zebra" in served.http.post("/v1/chat/completions", json=CHAT | {"model": "zebra"}, headers=headers).text
    root, stages = receiver.trace(trace_id)
    assert (root.name, root.is_error, root.attributes["error.type"], stages) == ("chat", True, "model_not_found", [])
    assert b"zebra" not in receiver.received


@pytest.mark.slow
def test_a_client_that_hangs_up_has_its_stages_so_far(served, receiver):
    trace_id, headers = new_trace()
    body = {"prompt": "Hello", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with served.http.stream("POST", "/v1/completions", json=body, headers=headers) as response:
        next(response.iter_lines())
    root, stages = receiver.trace(trace_id)
    assert (root.is_error, root.attributes["error.type"]) == (False, "cancelled")
    assert "prefill" in [span.name for span in stages] and all(span.end_ns <= root.end_ns for span in stages)


@pytest.mark.slow
def test_a_call_of_many_prompts_counts_all_and_shows_the_stages_of_some(served, receiver):
    trace_id, headers = new_trace()
    served.http.post("/v1/completions", json={"prompt": [[5, 6]] * 40, "max_tokens": 1}, headers=headers)
    root, stages = receiver.trace(trace_id)
    assert root.attributes["gen_ai.usage.input_tokens"] == 80
    assert [span.name for span in stages].count("prefill") == MAX_PROMPTS_TRACED


@pytest.mark.slow
def test_an_unsampled_parent_gives_no_span_and_a_malformed_one_a_new_trace(served, receiver):
    unsampled, headers = new_trace(flags="00")
    served.http.post("/v1/chat/completions", json=CHAT, headers=headers)
    response = served.http.post("/v1/chat/completions", json=CHAT, headers={"traceparent": "00-nonsense"})
    request_id = response.headers["x-request-id"]
    [root] = wait_until(lambda: [s for s in receiver.spans if s.attributes.get("gen_ai.response.id") == request_id])
    assert (response.status_code, root.parent_id) == (200, "")
    assert unsampled not in {span.trace_id for span in receiver.spans}


@pytest.mark.slow
def test_a_collector_that_never_answers_holds_up_no_request_and_no_stop(local):
    variables = {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600", "OTEL_BSP_MAX_QUEUE_SIZE": "8"}
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        with traced_frontends(local, url, OTEL_BSP_MAX_EXPORT_BATCH_SIZE="8", **variables) as served:
            served.http.post("/v1/chat/completions", json=CHAT)
            held, _ = mute.accept()
            assert {served.http.post("/v1/chat/completions", json=CHAT).status_code for _ in range(5)} == {200}
        with held:  # Its answer lets the exporter's thread end.
            held.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")


@pytest.mark.slow
def test_a_setting_that_the_sdk_refuses_fails_the_start_with_one_line(local, receiver):
    with (
        pytest.raises(StartError, match=r"max_queue_size.*OTEL_"),
        traced_frontends(local, receiver.http_url, OTEL_BSP_MAX_QUEUE_SIZE="-1"),
    ):
        pass
