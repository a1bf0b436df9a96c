import socket

import pytest

from tests.support import reference
from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_cluster import LocalCluster, random_prompt, wait_until


def test_workers_serve_on_an_ipv6_address():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    prompt = random_prompt(70)
    with LocalCluster(tiny_checkpoint(), stores=("file",), host="::1", dtype="float32") as cluster:
        wait_until(lambda: all(worker.node.frontends.outboxes for worker in cluster.workers.values()))
        reply = cluster.generate(prompt, temperature=0)
    assert reply.token_ids == reference.greedy(tiny_checkpoint(), prompt, 8)
    assert (reply.route.transferred_tokens, reply.route.recomputed_tokens) == (70, 0)
