"""Two hosts with their own addresses and processes, joined by one cable, with no route to anywhere else."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support.clusters import COMMAND, command_of, wait_until

APART = ("--net", "--pid", "--fork", "--kill-child", "--mount-proc")
# The first process of a host. When its stdin closes, it ends, and the kernel ends all the others.
INIT = "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()"
RAY_START = """
import os, pathlib, sys
from cluster.runtime.environment import confine
confine(pathlib.Path(sys.argv[1]), None)
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
os.execv(sys.executable, [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *sys.argv[2:]])
"""


class Host:
    def __init__(self, scope, address, folder, env, unshare):
        self.address, self.folder = address, folder
        folder.mkdir()
        self.env = env | {"CLUSTERCTL_HOME": str(folder)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = scope.enter_context(subprocess.Popen([*unshare, *APART, sys.executable, "-c", INIT], **pipes))
        assert holder.stdout.readline()
        (self.init,) = psutil.Process(holder.pid).children()
        self.as_its_root = ("nsenter", f"--target={self.init.pid}", "--user", "--preserve-credentials")
        self._enter = (*self.as_its_root, "--net", "--pid", "--mount", f"--wd={Path.cwd()}")
        self._started = []

    def run(self, *command, check=True):
        done = subprocess.run([*self._enter, *map(str, command)], env=self.env, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done

    def cli(self, *arguments, check=True):
        return self.run(*COMMAND, *arguments, check=check)

    def spawn(self, log, *command):
        """Its output goes to the file `log` in the host's folder. It ends with the host."""
        with (self.folder / log).open("w") as output:
            process = subprocess.Popen([*self._enter, *map(str, command)], env=self.env, stdout=output, stderr=output)
        self._started.append(process)
        return process

    def wait_for_output(self, process, log, text):
        def printed():
            output = (self.folder / log).read_text()
            assert process.poll() is None, output
            return text in output

        wait_until(printed, 300)

    def start_ray(self, *flags):
        """With a private home and no usage statistics, as docs/scaling.md tells users to."""
        flags = (f"--node-ip-address={self.address}", "--num-cpus=2", f"--object-store-memory={80 << 20}", *flags)
        process = self.spawn("ray.log", sys.executable, "-c", RAY_START, self.folder / "home", *flags)
        self.wait_for_output(process, "ray.log", "Ray runtime started")

    @contextmanager
    def pretend(self, features=None, memory_bytes=None):
        """The processes that start meanwhile find only these processor features, and this much memory."""
        (self.folder / "machine.json").write_text(json.dumps([features, memory_bytes]))
        try:
            yield
        finally:
            (self.folder / "machine.json").unlink()

    def processes(self, part_of_command):
        roots = [self.init, *(psutil.Process(each.pid) for each in self._started if each.poll() is None)]
        return [each for root in roots for each in root.children(True) if part_of_command in command_of(each)[:200]]

    def switch_off(self):
        self.init.kill()
        for process in self._started:
            process.wait()


@contextmanager
def two_hosts():
    """The cable is `cable` on both. They share the file system, and a token for Ray."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs unshare, nsenter and iproute2")
    cable = ("ip", "link", "add", "name", "cable", "type", "veth", "peer")
    trial = subprocess.run(
        ["unshare", "--map-root-user", *APART, *cable, "name", "end"], capture_output=True, text=True
    )
    if trial.returncode:
        pytest.skip(f"this machine does not allow namespaces with a veth pair: {trial.stderr.strip()}")
    with ExitStack() as scope:
        folder = Path(scope.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))  # short, for Ray's sockets
        (folder / "token").write_text(secrets.token_hex(32))
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(folder / "token"), "PYTHONUNBUFFERED": "1"}
        env.pop("RAY_AUTH_TOKEN", None)
        paths = str(Path(__file__).with_name("other_machine")), env.get("PYTHONPATH")
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        near = Host(scope, "192.0.2.1", folder / "a", env, ("unshare", "--map-root-user"))
        scope.callback(near.switch_off)
        far = Host(scope, "192.0.2.2", folder / "b", env, (*near.as_its_root, "unshare"))
        scope.callback(far.switch_off)
        subprocess.run([*near.as_its_root, "--net", *cable, "name", "cable", "netns", str(far.init.pid)], check=True)
        for host in (near, far):
            host.run("ip", "address", "add", f"{host.address}/30", "dev", "cable")
            for link in ("lo", "cable"):
                host.run("ip", "link", "set", link, "up")
            assert [route.split()[0] for route in host.run("ip", "route").stdout.splitlines()] == ["192.0.2.0/30"]
        yield near, far
