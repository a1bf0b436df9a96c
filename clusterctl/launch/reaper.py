"""The reaper is the root of a cluster's processes, and kills them all however the launcher or the supervisor ends.

It does nothing else, so that it is small enough never to be the one that fails. Its stdin comes from the launcher: the
launch spec, and then either "detach" or, when the launcher dies, the end of the file. Its stdout carries the
supervisor's events, and closes when all is cleaned up.
"""

import ctypes
import fcntl
import os
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from clusterctl.launch.processes import ProcessId, kill_descendants
from clusterctl.launch.spec import Event, LaunchSpec
from clusterctl.launch.state import ClusterState, StateFolder

DETACH = b"detach\n"
PR_SET_CHILD_SUBREAPER = 36
STOP_MARGIN_S = 15.0
# Ray's sockets lie some 75 bytes below the run folder, and the path of a socket holds about 100.
LONGEST_TEMP_FOLDER = 10


def run_reaper(folder: StateFolder) -> int:
    """Run the supervisor, clean up after it, and return the exit status."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay our descendants
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)

    line = sys.stdin.buffer.readline()
    options = msgspec.json.decode(line, type=LaunchSpec).options
    stop_timeout_s = options.shutdown_delay + options.shutdown_grace + STOP_MARGIN_S
    short = len(tempfile.gettempdir()) <= LONGEST_TEMP_FOLDER
    run_folder = Path(tempfile.mkdtemp(prefix="clusterctl-", dir=None if short else "/tmp"))
    status = 1
    try:
        fcntl.flock(os.open(run_folder, os.O_RDONLY), fcntl.LOCK_SH)  # systemd's cleaner of /tmp spares a locked folder
        folder.write(ClusterState(ProcessId.of(psutil.Process()), str(run_folder), stop_timeout_s))
        command = [sys.executable, "-P", "-m", "clusterctl.launch.supervise", *sys.argv[1:]]
        supervisor = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
        _send(supervisor, line)
        status = _watch(supervisor, signals, folder, stop_timeout_s)
    finally:
        kill_descendants(psutil.Process())
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if status:
            with suppress(OSError):
                own_logs = shutil.ignore_patterns("clusterctl-*")  # the link through which the dashboard shows them
                shutil.copytree(run_folder / "ray" / "session_latest" / "logs", folder.logs / "ray", ignore=own_logs)
        folder.forget(run_folder)
    return status


def _watch(supervisor: subprocess.Popen[bytes], signals: int, folder: StateFolder, stop_timeout_s: float) -> int:
    """Wait until the cluster must end. Return 0 if that was asked for."""
    selector = selectors.DefaultSelector()
    selector.register(signals, selectors.EVENT_READ)
    selector.register(sys.stdin.fileno(), selectors.EVENT_READ)
    deadline = None
    while ready := selector.select(None if deadline is None else deadline - time.monotonic()):
        for key, _ in ready:
            received = os.read(key.fd, 1024)
            if key.fd != signals:
                if received != DETACH:
                    return 0
                selector.unregister(key.fd)
            elif set(received) != {signal.SIGCHLD} and deadline is None:
                if not (state := folder.read()) or not state.serving:
                    return 0
                _send(supervisor, b"stop\n")
                deadline = time.monotonic() + stop_timeout_s
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if os.WIFSTOPPED(ended[1]):
                    os.kill(ended[0], signal.SIGCONT)  # Nothing can take the supervisor's place.
                elif ended[0] == supervisor.pid:
                    return int(ended[1] != 0)
    return 0


def _send(supervisor: subprocess.Popen[bytes], line: bytes) -> None:
    assert supervisor.stdin
    with suppress(BrokenPipeError):
        supervisor.stdin.write(line)


if __name__ == "__main__":
    try:
        sys.exit(run_reaper(StateFolder(sys.argv[1], Path.cwd())))
    except OSError as error:  # such as a full /tmp, or no more open files
        sys.stdout.buffer.write(msgspec.json.encode(Event("failed", f"the cluster cannot run: {error}")) + b"\n")
        raise
