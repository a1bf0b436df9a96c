import socket
import sys

import pytest

from cluster.process.ports import PortClaims, is_loopback, reachable_address
from cluster.runtime.placement import check_room, worker_resources
from llm_engine.spec.errors import StartError


def test_many_workers_fit_on_two_cpus_and_too_many_are_refused_with_the_sums():
    check_room(200, "cpu", {"CPU": 2})
    with pytest.raises(StartError, match=r"201 worker processes need 2\.01 CPUs and Ray has 2 free"):
        check_room(201, "cpu", {"CPU": 2})


def test_each_cuda_worker_has_a_gpu():
    assert worker_resources("cuda")["GPU"] == 1
    check_room(2, "cuda", {"CPU": 8, "GPU": 2})
    with pytest.raises(StartError, match="2 worker processes need 2 GPUs and Ray has 1 free"):
        check_room(2, "cuda", {"CPU": 8, "GPU": 1})


@pytest.mark.parametrize("ranks", [2, 3, 6, 7])
def test_as_many_workers_fit_on_a_gpu_as_were_planned_for_it(ranks):
    check_room(ranks, "cuda", {"CPU": 8, "GPU": 1}, ranks_per_gpu=ranks)
    with pytest.raises(StartError, match="GPUs and Ray has 1 free"):
        check_room(ranks + 1, "cuda", {"CPU": 8, "GPU": 1}, ranks_per_gpu=ranks)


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
