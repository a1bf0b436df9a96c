"""Memory policies, as Linux reports them, on a made-up host whose first node is the real node 0."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from llm_engine.backends.cpu import numa
from llm_engine.backends.cpu.memory import HUGE_PAGE_BYTES, zeros
from llm_engine.backends.cpu.packing import cached_arrays

MAPS = Path("/proc/thread-self/numa_maps")
MPOL_BIND = 2
ABSENT_NODE = 63  # Linux leaves it out of a policy, as it does a node that the cpuset forbids.


def bind_to_node_0():
    """Do to this thread what `numactl --membind 0` does, and tell whether that is allowed."""
    mode, mask, bits = ctypes.c_long(MPOL_BIND), ctypes.c_ulong(1), ctypes.c_long(64)
    return ctypes.CDLL(None).syscall(numa.SYSTEM_CALLS["set_mempolicy"], mode, ctypes.byref(mask), bits) == 0


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def policy_of(array):
    """For memory without a policy of its own, Linux gives that of the thread."""
    mappings = [line.split() for line in MAPS.read_text().splitlines()]
    return [policy for start, policy, *_ in mappings if int(start, 16) <= array.ctypes.data][-1]


@pytest.fixture(autouse=True)
def two_nodes(tmp_path, monkeypatch):
    if not (MAPS.exists() and policy_of(np.ones(1)) == "default" and in_a_new_thread(bind_to_node_0)):
        pytest.skip("needs Linux with NUMA, no policy yet, and the right to set one")
    for name in ("node0/cpu0", "node0/cpu1", "node0/cpulist", f"node{ABSENT_NODE}/cpu10", "power"):
        (tmp_path / "nodes" / name).mkdir(parents=True)
    monkeypatch.setattr(numa, "NODES", tmp_path / "nodes")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 10})
    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path / "cache"))


def policies():
    """Return the policy of a pool, that of the thread while it writes weights, and that of the thread afterwards."""
    pool, while_writing = zeros(np.uint8, 2 * HUGE_PAGE_BYTES), []

    def make():
        while_writing.append(policy_of(np.ones(1)))
        yield "weight", np.arange(5)

    assert cached_arrays("weights/any", make)["weight"].tolist() == [0, 1, 2, 3, 4]
    return policy_of(pool), *while_writing, policy_of(np.ones(1))


def test_the_pool_and_the_weights_are_interleaved_over_the_allowed_nodes():
    assert policies() == ("interleave:0", "interleave:0", "default")


def test_threads_that_share_a_node_keep_their_pages_there(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    assert policies() == ("default",) * 3


def test_the_users_policy_stays():
    assert in_a_new_thread(lambda: bind_to_node_0() and policies()) == ("bind:0",) * 3


@pytest.mark.parametrize("refused", [["get_mempolicy"], ["mbind", "set_mempolicy"]])
def test_a_host_that_refuses_the_calls_runs_with_one_warning(monkeypatch, caplog, refused):
    monkeypatch.setattr(numa, "SYSTEM_CALLS", numa.SYSTEM_CALLS | dict.fromkeys(refused, -1))
    numa._warn_once.cache_clear()
    assert policies() == ("default",) * 3
    assert caplog.text.count("cannot interleave memory") == 1


def test_the_threads_policy_is_put_back_after_an_error():
    with pytest.raises(ZeroDivisionError):
        cached_arrays("weights/any", lambda: 1 / 0)
    assert policy_of(np.ones(1)) == "default"
