import subprocess
from contextlib import closing

import pytest

from cluster.workers import exit_watch
from tests.support.clusters import KERNEL_TELLS_EXITS


@pytest.mark.skipif(not KERNEL_TELLS_EXITS, reason="this kernel does not tell how another's child ended")
@pytest.mark.parametrize(
    ("command", "oom_kills", "ending"),
    [
        ("exit 3", 1, "exited with status 3"),
        ("kill -TERM $$", 0, "was killed by signal 15 (Terminated)"),
        ("kill -KILL $$", 0, "was killed by signal 9 (Killed)"),
        ("kill -KILL $$", 1, "was killed by signal 9 (Killed), probably by the kernel's out-of-memory killer"),
    ],
)
def test_the_ending_of_a_process_is_named(monkeypatch, command, oom_kills, ending):
    before = exit_watch._oom_kills()
    process = subprocess.Popen(["sh", "-c", f"read line; {command}"], stdin=subprocess.PIPE)
    with closing(exit_watch.ExitWatch(process.pid)) as watch:
        assert watch.exit_code() is None
        process.communicate(b"\n")
        monkeypatch.setattr(exit_watch, "_oom_kills", lambda: before + oom_kills)
        assert (watch.exit_code(), watch.describe()) == (process.returncode, ending)
