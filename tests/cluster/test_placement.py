import socket
import sys

import pytest

from cluster.process.ports import PortClaims, is_loopback, reachable_address
from cluster.runtime.placement import ray_shortage, worker_resources
from llm_engine.spec.errors import StartError


def shares(model, ranks, device, ranks_per_gpu=1):
    return [(model, *worker_resources(device, ranks_per_gpu).values())] * ranks


def test_many_workers_fit_on_two_cpus_and_too_many_of_all_models_are_refused_with_the_sums():
    assert not ray_shortage(shares("a", 200, "cpu"), {"CPU": 2})
    shortage = ray_shortage(shares("a", 200, "cpu") + shares("b", 1, "cpu"), {"CPU": 2})
    assert shortage.problem == "the workers would need 2.01 CPUs together, and Ray has 2"


def test_each_cuda_worker_has_a_gpu_and_two_models_never_share_one():
    assert not ray_shortage(shares("a", 2, "cuda"), {"CPU": 8, "GPU": 2})
    assert "2 GPUs together, and Ray has 1" in ray_shortage(shares("a", 2, "cuda"), {"CPU": 8, "GPU": 1}).problem
    assert ray_shortage(shares("a", 1, "cuda", 2) + shares("b", 1, "cuda", 2), {"CPU": 8, "GPU": 1})


@pytest.mark.parametrize("ranks", [2, 3, 6, 7])
def test_as_many_workers_fit_on_a_gpu_as_were_planned_for_it(ranks):
    assert not ray_shortage(shares("a", ranks, "cuda", ranks), {"CPU": 8, "GPU": 1})
    assert ray_shortage(shares("a", ranks + 1, "cuda", ranks), {"CPU": 8, "GPU": 1})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can hold a port that way")
def test_a_claimed_port_is_kept_from_clients_but_open_to_its_server():
    claims = PortClaims()
    port = claims.claim("127.0.0.1", 0, "--grpc-port")
    with socket.socket() as client, pytest.raises(OSError, match="in use"):
        client.bind(("127.0.0.1", port))
    socket.create_server(("127.0.0.1", port)).close()
    with pytest.raises(StartError, match="--grpc-port and --http-port are both"):
        claims.claim("127.0.0.1", port, "--http-port")


def test_addresses():
    assert [is_loopback(host) for host in ("localhost", "127.0.0.2", "::1", "0.0.0.0", "::")] == [1, 1, 1, 0, 0]
    assert [reachable_address(host, 1) for host in ("0.0.0.0", "::", "box")] == ["127.0.0.1:1", "[::1]:1", "box:1"]
