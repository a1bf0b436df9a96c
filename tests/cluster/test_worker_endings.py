"""The cause of a worker's end is named. Plain processes stand in for its ranks here."""

import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from cluster.hosts.budget import Claim
from cluster.process.pids import Pid
from cluster.workers import tp_group
from worker_link.stream import CONNECTION_CLOSED

OUT_OF_MEMORY = ", probably by the kernel's out-of-memory killer"


@pytest.mark.parametrize(
    ("killed", "reported", "oom_kills", "ending"),
    [
        ([0], None, 0, "its process ended"),
        ([0], CONNECTION_CLOSED, 1, "its process ended" + OUT_OF_MEMORY),
        ([0], "a step failed (ValueError)", 1, "a step failed (ValueError)"),
        ([], "it was silent for 10 s", 0, "it was silent for 10 s"),
        ([0, 1], "a step failed (RuntimeError)", 0, "its rank 1 ended"),
        ([1], None, 1, "its rank 1 ended" + OUT_OF_MEMORY),
    ],
)
def test_the_ending_of_a_worker_is_named(monkeypatch, killed, reported, oom_kills, ending):
    hosts = SimpleNamespace(own=object())
    group = tp_group.TPGroup("decode-0", "decode", "model", hosts, SimpleNamespace(degree=lambda role: 2), Claim("1"))
    monkeypatch.setattr(tp_group, "count_oom_kills", lambda: group._oom_kills + oom_kills)
    with ExitStack() as scope:
        ranks = [scope.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE)) for _ in range(2)]
        group.host = hosts.own
        group._pids = [Pid.of(psutil.Process(rank.pid)) for rank in ranks]
        for rank in killed:
            ranks[rank].kill()
            ranks[rank].wait()
        assert group.explain(reported) == ending
