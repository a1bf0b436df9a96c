"""Schemathesis on the cluster's own OpenAPI document, with a stream running beside it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.specs.openapi import checks

from llm_engine.text.request import PARAMETERS
from router.frontend.http.operations import OPERATIONS
from tests.support.frontends import events, http_client

pytestmark = pytest.mark.slow
CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
VALID = {
    "/v1/completions": {"prompt": "hello"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "hello"}]},
    "/v1/responses": {"input": "hello"},
    "/v1/messages": {"messages": [{"role": "user", "content": "hello"}]},
    "/v1/embeddings": {"input": "hello"},
    "/v1/rerank": {"query": "hello", "documents": ["hello"]},
    "/tokenize": {"messages": [{"role": "user", "content": "hello"}]},
    "/detokenize": {"tokens": [5]},
}
bounded = settings(
    max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)


def bodies(path, body):
    """One bad field among thirty would hide the rest, so each is also tried alone in a valid request."""
    if not isinstance(body, dict):
        return [body]
    # The other routes hand the sampling parameters to the same code as completions do.
    own = [name for name in body if path == "/v1/completions" or name not in PARAMETERS]
    tried = [body, *(VALID[path] | {name: body[name]} for name in own)]
    generates = path.startswith("/v1") and path not in ("/v1/embeddings", "/v1/rerank")
    return [{"max_tokens": 2} | each for each in tried] if generates else tried


def streamed_ids(http):
    body = {"prompt": "hello", "temperature": 1, "seed": 5, "max_tokens": 100, "ignore_eos": True}
    streamed = events(http.post("/v1/completions", json=body | {"stream": True, "return_token_ids": True}))
    return [event["choices"][0]["token_ids"] for event in streamed]


@pytest.mark.parametrize("api", ["/v1/responses", "/v1/messages", "the rest"])
def test_generated_requests_find_no_5xx_and_leave_a_stream_unchanged(tiny, tiny_cluster, api):
    def is_tried(path):
        return next((own for own in ("/v1/responses", "/v1/messages") if path.startswith(own)), "the rest") == api

    schema = schemathesis.openapi.from_url(f"{tiny_cluster.http_url}/openapi.json")
    schema.validate()
    expected, done, succeeded = streamed_ids(tiny), threading.Event(), set()

    def stream_beside():
        with http_client(tiny_cluster.http_url) as http:
            while True:
                assert streamed_ids(http) == expected
                if done.wait(0.5):
                    return

    def try_operation(operation, mode):
        @bounded
        @given(operation.as_strategy(generation_mode=mode))
        def run(case):
            for body in bodies(operation.path, case.body):
                case.body = body
                if case.call_and_validate(checks=CHECKS, timeout=120).status_code == 200:
                    succeeded.add(operation.path)

        run()

    with ThreadPoolExecutor() as pool:
        beside = pool.submit(stream_beside)
        try:
            for operation in (found.ok() for found in schema.get_all_operations() if is_tried(found.ok().path)):
                if operation.path == "/v1/messages/count_tokens":  # Its body is that of /v1/messages.
                    continue
                try_operation(operation, schemathesis.GenerationMode.POSITIVE)
                if operation.path in VALID:
                    try_operation(operation, schemathesis.GenerationMode.NEGATIVE)
        finally:
            done.set()
        beside.result()
    untried = ("model", "openapi", "get_response", "delete_response", "count_tokens")
    untried += ("embed", "rerank")  # A model that generates refuses them all.
    assert succeeded >= {each.path for each in OPERATIONS if is_tried(each.path) and each.handler not in untried}
