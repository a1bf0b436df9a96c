"""Real clusters for tests, started only as a user would start them."""

import os
import subprocess
import sys
import time
from unittest import mock

from clusterctl import Cluster

FREE_PORTS = {"grpc_port": 0, "http_port": 0, "dashboard_port": 0}
COMMAND = (sys.executable, "-m", "clusterctl")


class TestCluster(Cluster):
    """The default cluster of a state folder of its own, on free ports. Commands find it by `env`."""

    __test__ = False

    def __init__(self, home, **flags):
        # A loaded test machine can keep a healthy worker silent for long.
        super().__init__(**FREE_PORTS | {"worker_timeout": 60} | flags)
        self.home = home
        self.env = {"CLUSTERCTL_HOME": str(home)}

    def start(self):
        with mock.patch.dict(os.environ, self.env):
            return super().start()

    def cli(self, *arguments, **options):
        return run_cli(*arguments, env=self.env | options.pop("env", {}), **options)


def run_cli(*arguments, env=None, check=True, **options):
    """Runs `clusterctl`, with `env` added to the environment. Other options are those of subprocess.run."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], env=os.environ | (env or {}), capture_output=True, text=True, **options
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def wait_until(condition, timeout_s=120):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {timeout_s} s"
        time.sleep(0.1)
    return value
