"""Real clusters for tests, started only as a user would start them."""

import io
import json
import os
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest

from clusterctl import Cluster
from clusterctl.launch.processes import has_ended

FREE_PORTS = {"grpc_port": 0, "http_port": 0, "dashboard_port": 0}
FREE_PORT_FLAGS = ("--grpc-port=0", "--http-port=0", "--dashboard-port=0")
COMMAND = (sys.executable, "-m", "clusterctl")


class TestCluster(Cluster):
    """The default cluster of a state folder of its own, on free ports. Commands find it by `env`.

    A stream that must last until a fault needs a `cache_salt` of its own: one that repeats an answer is drafted whole.
    """

    __test__ = False

    def __init__(self, home, **flags):
        # A loaded test machine can keep a healthy worker silent for long.
        super().__init__(**FREE_PORTS | {"worker_timeout": 60} | flags)
        self.home = home
        self.env = {"CLUSTERCTL_HOME": str(home), "RAY_metrics_report_interval_ms": "8000"}

    def start(self):
        with mock.patch.dict(os.environ, self.env):
            return super().start()

    def cli(self, *arguments, **options):
        return run_cli(*arguments, env=self.env | options.pop("env", {}), **options)

    def call(self, *arguments, check=True):
        return call_cli(*arguments, env=self.env, check=check)


def with_free_ports(*flags):
    """Adds a flag for each port that `flags` does not set, since `up` refuses two values for one."""
    given = {str(flag).partition("=")[0] for flag in flags}
    return [*(flag for flag in FREE_PORT_FLAGS if flag.partition("=")[0] not in given), *map(str, flags)]


def run_cli(*arguments, env=None, check=True, **options):
    """Runs `clusterctl`, with `env` added to the environment. Other options are those of subprocess.run."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], env=os.environ | (env or {}), capture_output=True, text=True, **options
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def call_cli(*arguments, env=None, check=True):
    """The same in this process, which saves its start. It is for a command that reads no input and takes no signal."""
    from clusterctl.__main__ import main

    command = ["clusterctl", *map(str, arguments)]
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        mock.patch.dict(os.environ, env or {}),
        mock.patch.object(sys, "argv", command),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    status = ended.value.code or 0
    if isinstance(status, str):  # Python prints such a message as it exits.
        print(status, file=stderr)
        status = 1
    done = subprocess.CompletedProcess(command, status, *(each.buffer.getvalue().decode() for each in (stdout, stderr)))
    assert not check or done.returncode == 0, done.stderr
    return done


def wait_until(condition, timeout_s=120, every_s=0.1):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {timeout_s} s"
        time.sleep(every_s)
    return value


class Foreground:
    """`clusterctl up` as a child process, and everything that it started."""

    def __init__(self, home, *flags, env=None):
        self.env = {"CLUSTERCTL_HOME": str(home)}
        self.folder = home / "default"
        self._output = home / "output"
        self._shared_memory = set(os.listdir("/dev/shm"))
        self._seen, self._run_folder = set(), None
        with self._output.open("w") as output:
            self.launcher = subprocess.Popen(
                [*COMMAND, "up", *with_free_ports(*flags)],
                env=os.environ | self.env | (env or {}),
                stdout=output,
                stderr=output,
                process_group=0,  # as a shell would, so that a test can send Ctrl-C to the whole job
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.launcher.kill()
        self.launcher.wait()
        wait_until(lambda: not (self.folder / "state.json").exists())

    @property
    def output(self):
        return self._output.read_text()

    def cli(self, *arguments, **options):
        return run_cli(*arguments, env=self.env | options.pop("env", {}), **options)

    def call(self, *arguments, check=True):
        return call_cli(*arguments, env=self.env, check=check)

    def wait_for(self, condition):
        def check():
            assert self.launcher.poll() is None, self.output
            return condition()

        return wait_until(check, timeout_s=280)

    def wait_for_output(self, text):
        self.wait_for(lambda: text in self.output)

    def processes(self):
        """The launcher's descendants. They are remembered for `assert_nothing_left`."""
        found = []
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            found = psutil.Process(self.launcher.pid).children(recursive=True)
            self._run_folder = Path(json.loads((self.folder / "state.json").read_text())["run_folder"])
        self._seen.update(found)
        return found

    def find(self, part_of_command):
        return next((process for process in self.processes() if part_of_command in command_of(process)[:200]), None)

    def wait_for_exit(self):
        def exited():
            self.processes()
            return self.launcher.poll() is not None

        wait_until(exited)
        return self.launcher.returncode

    def assert_nothing_left(self):
        wait_until(lambda: all(map(has_ended, self._seen)), timeout_s=30)
        assert not working_in(self.folder)
        assert not (self._run_folder and self._run_folder.exists())
        kept = {
            "lock",
            "logs",
            "logs.previous",
            "pins.json",
            *(f"responses.sqlite{end}" for end in ("", "-wal", "-shm")),
        }
        assert {path.name for path in self.folder.iterdir()} <= kept
        wait_until(lambda: set(os.listdir("/dev/shm")) <= self._shared_memory, timeout_s=30)


def command_of(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def working_in(folder):
    """Finds a cluster's processes whoever their parent is: they all start in its state folder."""
    return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(folder)]
