"""Every API gives a request its tenant, its objectives and its bounded priority, and tells a client when to retry."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import grpc
import openai
import pytest

from clusterctl import AsyncClient, Client, RequestError, UsageError
from llm_engine.spec.objectives import Objectives
from router.frontend.llm_d_headers import FAIRNESS_HEADER, TPOT_HEADER, TTFT_HEADER
from router.settings import TenantSettings
from tests.support.frontends import scripted_frontends
from tests.support.text_models import smollm2_config

MESSAGES = [{"role": "user", "content": "Hello"}]
BODIES = {
    "completions": {"prompt": "Hello"},
    "chat/completions": {"messages": MESSAGES},
    "responses": {"input": "Hello"},
    "messages": {"messages": MESSAGES, "max_tokens": 8},
}


@pytest.fixture(scope="module")
def _served(tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text("nightly: nightly-key\nchat: chat-key\n")
    tenants = {"nightly": TenantSettings(min_priority=10)}
    with scripted_frontends(smollm2_config(), api_key_file=str(keys), share_cache=True, tenants=tenants) as served:
        yield served


@pytest.fixture
def served(_served):
    _served.dispatcher.reset()
    _served.dispatcher.script = [827, 2]
    return _served


def post(served, api, headers=(), key="chat-key", **fields):
    return served.http.post(f"/v1/{api}", json=BODIES.get(api, {}) | fields, headers=[("x-api-key", key), *headers])


def own_client(served, kind=Client, **options):
    return kind(f"127.0.0.1:{served.frontends.grpc_port}", api_key="chat-key", **options)


@pytest.mark.parametrize("api", [*BODIES, "grpc"])
def test_the_headers_and_the_tenant_reach_the_request(served, api):
    headers = {TTFT_HEADER.upper(): "1500", TPOT_HEADER: "62.5", FAIRNESS_HEADER: "user 17"}
    if api == "grpc":
        with own_client(served, headers=headers) as client:
            client.generate("Hello")
    else:
        post(served, api, headers.items()).raise_for_status()
    [job] = served.dispatcher.jobs
    assert (job.objectives, job.fairness_id) == (Objectives(1.5, 0.0625), "user 17")
    assert (job.tenant, job.cache_tenant) == ("chat", "")


def test_zero_or_nothing_sets_no_objective(served):
    post(served, "completions", [(TTFT_HEADER, "0"), (TPOT_HEADER, ""), (FAIRNESS_HEADER, "")]).raise_for_status()
    assert (served.dispatcher.jobs[0].objectives, served.dispatcher.jobs[0].fairness_id) == (Objectives(), "")


@pytest.mark.parametrize(
    "headers",
    [
        *([(TTFT_HEADER, value)] for value in ("200ms", "-1", "nan", "inf", "1e11", "1,5", "0.2", b"\xff")),
        [(TPOT_HEADER, "fast" * 1000)],
        [(FAIRNESS_HEADER, "x" * 257)],
        [(FAIRNESS_HEADER, "the client's"), (FAIRNESS_HEADER, "the gateway's")],
    ],
    ids=lambda headers: ascii(headers[0][1][:8]),
)
def test_a_bad_header_is_named_in_every_api(served, headers):
    name = headers[0][0]
    for api in (*BODIES, "embeddings"):
        response = post(served, api, headers)
        error = response.json()["error"]
        assert (response.status_code, error["param"], error["message"].startswith(name)) == (400, name, True)
    assert not served.dispatcher.jobs


def test_bad_metadata_is_named_too(served):
    with own_client(served, headers={TPOT_HEADER: "soon"}) as client:
        for call in (client.generate, client.embed):
            with pytest.raises(RequestError) as refused:
                call("Hello")
            assert (refused.value.code, refused.value.param) == ("invalid_request", TPOT_HEADER)
    with pytest.raises(UsageError, match="printable ASCII"):
        own_client(served, headers={FAIRNESS_HEADER: "Zoë"})


def test_the_openapi_document_has_the_headers_on_every_route_that_runs_the_model(served):
    paths = served.http.get("/openapi.json").json()["paths"]
    for api in (*BODIES, "embeddings"):
        operation = paths[f"/v1/{api}"]["post"]
        assert [each["name"] for each in operation["parameters"]] == [TTFT_HEADER, TPOT_HEADER, FAIRNESS_HEADER]
        assert "Retry-After" in operation["responses"]["429"]["headers"]


@pytest.mark.parametrize("api", BODIES)
def test_min_priority_bounds_how_urgent_a_tenants_requests_are(served, api):
    for key, fields in (("nightly", {}), ("nightly", {"priority": 11}), ("chat", {"priority": -5})):
        post(served, api, key=f"{key}-key", **fields).raise_for_status()
    assert [job.priority for job in served.dispatcher.jobs] == [10, 11, -5]


@pytest.mark.parametrize(("wait_s", "header"), [(None, "1"), (0.01, "1"), (7.2, "8"), (900, "60")])
def test_retry_after_is_whole_seconds_that_every_sdk_takes(served, wait_s, header):
    served.dispatcher.script = [RequestError("rate_limited", "wait", retry_after_s=wait_s)]
    for api in BODIES:
        response = post(served, api, stream=True)
        assert (response.status_code, response.headers["retry-after"]) == (429, header)
        assert response.json()["error"]["type"] == "rate_limit_error"
    with own_client(served, max_retries=0) as client, pytest.raises(RequestError) as refused:
        client.generate("Hello")
    assert (refused.value.code, refused.value.retry_after_s) == ("rate_limited", float(header))
    assert refused.value.__context__.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_the_sdks_and_our_clients_wait_as_long_as_they_are_told(served, monkeypatch):
    """Each may retry once, and is refused for longer than it would wait by itself."""
    refused_until, submit = {}, served.dispatcher.submit

    def limited(job, so_far=None, image_files=None):
        wait_s = refused_until.setdefault(job.fairness_id, time.monotonic() + 1.2) - time.monotonic()
        generation = submit(job, so_far)
        if wait_s > 0:  # As the routing process's refusal does, it comes after the submission.
            generation._unread.clear()
            generation.fail(RequestError("rate_limited", "wait", retry_after_s=wait_s))
        return generation

    def call_sdk(api, stream):
        options = {"api_key": "chat-key", "max_retries": 1, "default_headers": {FAIRNESS_HEADER: f"{api} {stream}"}}
        is_anthropic = api == "messages"
        sdk, url = (anthropic.Anthropic, served.url) if is_anthropic else (openai.OpenAI, f"{served.url}/v1")
        with sdk(base_url=url, **options) as client:
            route = client.chat.completions if api == "chat/completions" else getattr(client, api)
            answer = route.create(model=model, stream=stream, **BODIES[api])
            return list(answer) if stream else answer

    def call_blocking():
        with own_client(served, max_retries=1, headers={FAIRNESS_HEADER: "blocking"}) as client:
            return client.generate("Hello").text

    async def call_async():
        async with own_client(served, AsyncClient, max_retries=1, headers={FAIRNESS_HEADER: "async"}) as client:
            return (await client.generate("Hello")).text

    model = served.dispatcher.catalog.find(None).name
    monkeypatch.setattr(served.dispatcher, "submit", limited)
    with ThreadPoolExecutor(10) as threads:
        calls = [threads.submit(call_sdk, api, stream) for api in BODIES for stream in (False, True)]
        calls += [threads.submit(call_blocking), threads.submit(asyncio.run, call_async())]
        assert all(call.result() for call in calls)
    assert (len(refused_until), len(served.dispatcher.jobs)) == (10, 20)


def test_our_client_does_not_wait_beyond_its_deadline_or_for_a_full_cluster(served):
    for error in (RequestError("rate_limited", "wait", retry_after_s=60), RequestError("overloaded", "full")):
        served.dispatcher.script = [error]
        with own_client(served, timeout_s=50) as client, pytest.raises(RequestError) as refused:
            client.generate("Hello")
        assert refused.value.code == error.code
    assert len(served.dispatcher.jobs) == 2
