"""Several frontends serve one cluster as if they were one, and the Python clients outlive any of them."""

import asyncio
import socket
from contextlib import ExitStack

import httpx
import psutil
import pytest

from cluster.process.ports import PortClaims, check_free, split
from clusterctl import AsyncClient, Client
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import TestCluster, wait_until
from tests.support.metrics import scrape, total

PROMPT = list(range(3, 100))
LONG = {"max_tokens": 500, "ignore_eos": True, "temperature": 1, "n": 2, "logprobs": 1}


@pytest.fixture(scope="module")
def two_frontends(tmp_path_factory):
    flags = {"model": tiny_checkpoint("gemma3_text", "bfloat16"), "prefill": 0, "num_blocks": 600}
    with TestCluster(tmp_path_factory.mktemp("frontends"), frontends=2, metrics_port=0, **flags) as cluster:
        yield cluster


def frontends_of(cluster):
    status = wait_until(lambda: (status := cluster.status())["degraded"] == [] and status)
    return [psutil.Process(frontend["pid"]) for frontend in status["frontends"]]


def client_ports(frontend):
    return {connection.raddr.port for connection in frontend.net_connections() if connection.raddr}


def one_connection_to_each(cluster, stack):
    """Return an HTTP client for each frontend, which keeps its connection."""
    frontends, clients = frontends_of(cluster), {}
    while len(clients) < len(frontends):
        client = stack.enter_context(httpx.Client(base_url=cluster.http_url, timeout=120, trust_env=False))
        port = client.get("/live").extensions["network_stream"].get_extra_info("client_addr")[1]
        clients[next(frontend for frontend in frontends if port in client_ports(frontend))] = client
    return list(clients.values())


def kill_the_frontend_of_the_stream(cluster, frontends):
    """Only a stream of this process is open on the gRPC port."""
    port = split(cluster.endpoint.grpc)[1]
    ours = {each.laddr.port for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port}
    next(frontend for frontend in frontends if ours & client_ports(frontend)).kill()


def content(deltas):
    by_sample = sorted(deltas, key=lambda delta: delta.index)
    return [(delta.index, delta.text, delta.token_ids, delta.logprobs, delta.finish_reason) for delta in by_sample]


@pytest.mark.cluster
def test_any_frontend_has_the_stored_responses_and_the_whole_metrics(two_frontends):
    def generated(client):
        lines = client.get("/metrics").text.splitlines()
        return float(next(line for line in lines if line.startswith("vllm:generation_tokens_total")).split()[-1])

    with ExitStack() as stack:
        first, second = one_connection_to_each(two_frontends, stack)
        before, body = generated(first), {"input": "Hello", "max_output_tokens": 16}
        opening = first.post("/v1/responses", json=body).json()
        psutil.Process(two_frontends.status()["router"]["pid"]).kill()
        following = second.post("/v1/responses", json=body | {"previous_response_id": opening["id"]}).json()
        assert following["usage"]["input_tokens"] > 2 * opening["usage"]["input_tokens"]
        made = opening["usage"]["output_tokens"] + following["usage"]["output_tokens"]
        assert generated(first) == generated(second) == before + made
        assert second.get(f"/v1/responses/{opening['id']}").json() == opening
        assert second.delete(f"/v1/responses/{opening['id']}").status_code == 200
        assert first.get(f"/v1/responses/{opening['id']}").status_code == 404


@pytest.mark.cluster
def test_both_clients_resume_their_streams_when_their_frontend_dies(two_frontends):
    address = two_frontends.endpoint.grpc

    async def interrupted_async(frontends):
        async with AsyncClient(address) as client:
            deltas = []
            async for delta in client.stream(PROMPT, seed=7, cache_salt="third", **LONG):
                deltas.append(delta)
                if len(deltas) == 10:
                    kill_the_frontend_of_the_stream(two_frontends, frontends)
            return deltas

    frontends = frontends_of(two_frontends)
    with Client(address) as client:
        undisturbed, deltas = list(client.stream(PROMPT, seed=7, **LONG)), []
        # Under the same salt, the repeat would be drafted whole and end before the kill.
        for delta in client.stream(PROMPT, seed=7, cache_salt="second", **LONG):
            deltas.append(delta)
            if len(deltas) == 10:
                kill_the_frontend_of_the_stream(two_frontends, frontends)
    wait_until(lambda: sum(frontend["restarts"] for frontend in two_frontends.status()["frontends"]) == 1)
    for stream in (deltas, asyncio.run(interrupted_async(frontends_of(two_frontends)))):
        assert content(stream) == content(undisturbed)
        assert (len({delta.request_id for delta in stream}), stream[-1].usage.completion_tokens) == (1, 1000)
        assert stream[-1].route.reason == "its client resumed it"
    wait_until(lambda: not any(worker["blocks_held"] for worker in two_frontends.status()["workers"]))
    assert two_frontends.status()["counters"]["cancelled"] == 2

    def lost_frontends():
        return total(scrape(two_frontends.metrics_url), "clusterctl_processes_lost_total", process="frontend")

    metrics_port = httpx.URL(two_frontends.metrics_url).port
    for frontend in frontends_of(two_frontends):
        assert metrics_port in {each.laddr.port for each in frontend.net_connections() if not each.raddr}
    wait_until(lambda: lost_frontends() == 2)


@pytest.mark.cluster
def test_a_frontend_hangs_on_neither_a_silent_supervisor_nor_a_silent_routing_process(two_frontends):
    def readiness():
        response = http.get("/ready")
        return response.status_code, response.json()["degraded"]

    routing = psutil.Process(two_frontends.status()["router"]["pid"])
    supervisor, reaper = routing.parents()[:2]
    silent = ["the routing process does not answer", "the supervisor does not answer"]
    with ExitStack() as stack:
        http, _ = one_connection_to_each(two_frontends, stack)
        stack.callback(reaper.resume)
        for process in (reaper, supervisor, routing):  # Each would otherwise continue or replace the next.
            process.suspend()
        try:
            assert http.get("/metrics").json()["error"]["code"] == "unavailable"
            assert http.get(two_frontends.metrics_url).status_code == 503
            wait_until(lambda: readiness() == (503, silent))
        finally:
            routing.resume()
        wait_until(lambda: readiness() == (200, silent[1:]))
        body = {"input": "Hello", "max_output_tokens": 16}
        first = http.post("/v1/responses", json=body).json()
        assert http.post("/v1/responses", json=body | {"previous_response_id": first["id"]}).json()["store"]
        assert silent[1] in two_frontends.cli("scale", "--decode", "2", check=False).stderr
        reaper.resume()
        wait_until(lambda: readiness() == (200, []))
    assert len(two_frontends.status()["workers"]) == 1, "the change that was refused was made later"


def test_a_port_is_refused_if_another_cluster_has_claimed_it_or_a_server_would_share_it():
    first = PortClaims()
    port = first.claim("127.0.0.1", 0, "--grpc-port")
    with pytest.raises(StartError, match=f"port {port} is in use"):
        PortClaims().claim("127.0.0.1", port, "--grpc-port")
    check_free("127.0.0.1", port, "--grpc-port")
    with socket.create_server(("127.0.0.1", port), reuse_port=True), pytest.raises(StartError, match="--grpc-port"):
        check_free("127.0.0.1", port, "--grpc-port")
