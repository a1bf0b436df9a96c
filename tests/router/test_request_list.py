"""Who may list and cancel which requests, and what each API's client is told. Real workers, behind two frontends."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from clusterctl import Client, RequestError
from clusterctl.launch.state import Endpoint
from clusterctl.sdk.admin_client import AdminClient
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import call_cli
from tests.support.embedding_models import embedding_checkpoint
from tests.support.frontends import running_frontends
from tests.support.local_cluster import LocalCluster, wait_until

pytestmark = pytest.mark.slow
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/completions": {"prompt": ["Hello", "Hi"]},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 4},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 4},
    "/v1/messages": {"messages": HELLO, "max_tokens": 4},
}


@pytest.fixture(scope="module")
def local():
    with LocalCluster(tiny_checkpoint(), stores=("file",)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def frontends(local, tmp_path_factory):
    """Two with API keys, and one without."""
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("blue: blue-key\nred: red-key\n")
    with ExitStack() as stack:
        parts = local.config, local.router, local.loop
        yield [
            stack.enter_context(running_frontends(*parts, admin_keys=("admin-key",), api_key_file=file))
            for file in (str(keys), str(keys), None)
        ]


@contextmanager
def queue_held(local):
    """No worker takes a request meanwhile. Yield a pool for the clients that wait."""

    def hold(is_held):
        for worker in local.dispatcher.registry.workers.values():
            worker.draining = is_held
        local.dispatcher.context.admission.retry()

    with ThreadPoolExecutor(4) as clients:
        local.on_loop(hold, True)
        try:
            yield clients
        finally:
            local.on_loop(hold, False)
    local.wait_until_at_rest()


def address(served):
    return f"127.0.0.1:{served.frontends.grpc_port}"


def as_holder(served, key, method, *arguments):
    with AdminClient(Endpoint(address(served), admin_key=key)) as admin:
        return getattr(admin, method)(*arguments)


def queued(served, key, count):
    def listed():
        requests = as_holder(served, key, "requests")["requests"]
        return len(requests) == count and requests

    return wait_until(listed)


def post(served, key, path="/v1/chat/completions", **more):
    return served.http.post(path, json=BODIES[path] | more, headers={"authorization": f"Bearer {key}"})


def test_a_key_lists_and_cancels_only_its_own_on_any_frontend(local, frontends):
    first, second, _ = frontends
    with queue_held(local) as clients:
        blue, red = clients.submit(post, first, "blue-key"), clients.submit(post, second, "red-key")
        everybodys = {each["tenant"]: each for each in queued(first, "admin-key", 2)}
        assert {(each["state"], len(each["workers"])) for each in everybodys.values()} == {("queued", 0)}
        assert [each["id"] for each in queued(first, "red-key", 1)] == [everybodys["red"]["id"]]
        assert len(as_holder(first, "admin-key", "requests", "blue")["requests"]) == 1

        assert as_holder(first, "red-key", "cancel", everybodys["blue"]["id"])["ids"] == []
        for call in (("cancel", "", "blue"), ("requests", "blue")):
            with pytest.raises(RequestError, match="need the admin key"):
                as_holder(first, "red-key", *call)
        with pytest.raises(RequestError, match="name the request"):
            as_holder(first, "admin-key", "cancel")
        with pytest.raises(RequestError) as refused:
            as_holder(first, "wrong-key", "requests")
        assert refused.value.code == "invalid_api_key"
        assert as_holder(first, "red-key", "cancel", everybodys["red"]["id"])["ids"] == [everybodys["red"]["id"]]
    assert (blue.result().status_code, red.result().status_code) == (200, 499)
    assert {each["tenant"] for each in as_holder(second, "blue-key", "requests")["slowest"]} == {"blue"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_calls_id_cancels_all_its_prompts_in_every_api(local, frontends, path, stream):
    count = len(BODIES[path].get("prompt", [""]))
    with queue_held(local) as clients:
        response = clients.submit(post, frontends[0], "blue-key", path, stream=stream)
        ids = [each["id"] for each in queued(frontends[1], "blue-key", count)]
        assert sorted(as_holder(frontends[1], "admin-key", "cancel", ids[0][:24])["ids"]) == sorted(ids)
        assert (response.result().status_code, "an operator cancelled" in response.result().text) == (499, True)


def test_a_call_is_also_named_by_one_of_its_prompts_by_the_start_of_its_id_or_by_its_own_label(local, frontends):
    def send(label, path="/v1/chat/completions"):
        headers = {"authorization": "Bearer blue-key", "x-request-id": label}
        return clients.submit(frontends[0].http.post, path, json=BODIES[path], headers=headers)

    def cancel(name, key="admin-key"):
        return sorted(as_holder(frontends[1], key, "cancel", name)["ids"])

    with queue_held(local) as clients:
        responses = [send("twice"), send("twice"), send("once"), send("pair", "/v1/completions")]
        ids = {}
        for each in queued(frontends[1], "blue-key", 5):
            ids.setdefault(each["label"], []).append(each["id"])
        with pytest.raises(RequestError, match="'twice' stands for 2 calls"):
            cancel("twice")
        assert cancel("once", "red-key") == cancel(ids["once"][0][:7]) == []
        assert cancel("once") == ids["once"]
        assert cancel(ids["twice"][0][:8]) == ids["twice"][:1]
        assert cancel(ids["pair"][0][:24] + "-1027") == sorted(ids["pair"])
    assert sorted(each.result().status_code for each in responses) == [200, 499, 499, 499]


def test_without_api_keys_anyone_may_list_but_a_cancel_needs_the_admin_key(local, frontends):
    served = frontends[2]
    with queue_held(local) as clients, Client(address(served)) as client:
        reply = clients.submit(client.generate, "Hello")
        [request] = queued(served, None, 1)
        with pytest.raises(RequestError, match="needs the admin key"):
            as_holder(served, None, "cancel", request["id"])
        with pytest.raises(RequestError, match="no tenants"):
            as_holder(served, "admin-key", "requests", "blue")
        call_cli("cancel", request["id"], "--address", address(served), env={"CLUSTERCTL_ADMIN_KEY": "admin-key"})
        assert reply.exception().code == "cancelled"  # The client does not send it again.


def test_a_listed_id_does_not_fetch_its_stored_response(frontends):
    served = frontends[2]
    answer = post(served, "unused", "/v1/responses")
    request_id = answer.headers["x-request-id"]
    assert served.http.get(f"/v1/responses/{answer.json()['id']}").status_code == 200
    assert served.http.get(f"/v1/responses/resp_{request_id}").status_code == 404
    assert answer.json()["id"].startswith(f"resp_{request_id}")


def test_the_stages_of_an_ended_request_are_the_times_of_its_route(frontends):
    answer = post(frontends[0], "red-key", ignore_eos=True).json()
    [choice], arguments = answer["choices"], ("--slowest", "--json", "--address", address(frontends[1]))
    listed = json.loads(call_cli("requests", *arguments, env={"CLUSTERCTL_API_KEY": "red-key"}).stdout)
    [record] = [each for each in listed if each["id"] in answer["id"]]
    assert [each["age_s"] for each in listed] == sorted((each["age_s"] for each in listed), reverse=True)
    assert [stage["kind"] for stage in record["stages"]] == ["queue", "prefill", "handoff", "decode"]
    assert record["workers"] == [choice["route"]["prefill_worker"], choice["route"]["decode_worker"]]
    assert record["stages"][1]["end_s"] == pytest.approx(record["ttft_s"], abs=1e-3)
    assert (record["prompt_tokens"], record["output_tokens"]) == (answer["usage"]["prompt_tokens"], 4)


def test_the_inputs_that_a_large_call_holds_back_are_counted_and_a_gateway_sees_them_wait():
    with (
        LocalCluster(embedding_checkpoint(), decode=0, stores=("file",), max_num_seqs=16) as cluster,
        running_frontends(cluster.config, cluster.router, cluster.loop) as served,
    ):
        with queue_held(cluster) as clients:
            response = clients.submit(served.http.post, "/v1/embeddings", json={"input": ["Hello"] * 50})
            queued(served, None, 16)
            assert as_holder(served, None, "requests")["held_back_inputs"] == 34
            assert "have 34 more inputs" in call_cli("requests", "--address", address(served)).stdout
            assert re.search(r"^vllm:num_requests_waiting{.*} 50\.0$", served.http.get("/metrics").text, re.MULTILINE)
        assert len(response.result().json()["data"]) == 50


@pytest.mark.parametrize("arguments", [(), ("some-id", "--tenant", "blue"), ("",)])
def test_cancel_needs_either_an_id_or_a_tenant(arguments):
    assert "either a request's id or a --tenant" in call_cli("cancel", *arguments, check=False).stderr
