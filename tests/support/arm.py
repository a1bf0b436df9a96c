"""Calls functions in an arm64 Python under qemu. That shows whether results are right, and nothing of speed.

That Python has no torch, and LLVM is ten times slower in it. So this process plans a model, packs its weights into the
disk cache, and compiles each kernel that the other asks for.
"""

import os
import subprocess
from multiprocessing import Pipe
from pathlib import Path
from unittest import mock

from llm_engine.backends.cpu import host
from llm_engine.backends.cpu.codegen.jit import compile_object
from llm_engine.backends.cpu.packing import packed_weights
from llm_engine.disk_cache import cache_folder
from llm_engine.planning.plan import plan_engine

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".venv-arm"
# qemu's newest processor, without the features that the kernels do not use and that slow the emulation down.
NEWEST_CPU = "max,pauth=off,sve=off,sme=off"


def has_arm():
    return (FOLDER / "installed").exists()


def prepare_arm():
    """Unpacks qemu and the arm64 Python if they are missing, and tells whether they are there."""
    return subprocess.run(["bash", "-c", "source scripts/environment.sh && prepare_arm"], cwd=ROOT).returncode == 0


class EmulatedArm:
    """The emulated process starts with the first call, and again after a call that it did not finish."""

    def __init__(self, cpu=NEWEST_CPU, cross_compiles=True):
        self._cpu, self._cross_compiles = cpu, cross_compiles
        self._process = self._connection = None

    def plan(self, options):
        """Returns the config that the emulated host would plan, with its weights packed."""
        features = self.call(host.host_features)
        with mock.patch.multiple(host, host_features=lambda: features, has_apple_cores=lambda: False):
            config = plan_engine(options)
            packed_weights(host.instructions_for(config.arithmetic), config)
        return config

    def call(self, function, *arguments):
        """Returns what `function` returns there. It takes this process's instruction sets, and so any low tiles."""
        if not self._process:
            self._start()
        try:
            self._connection.send((host.VARIANTS, function, arguments))
            while True:
                kind, content = self._connection.recv()
                if kind != "compile":
                    break
                self._connection.send(compile_object(*content))
        except EOFError:
            status = self._process.wait()
            self.close()
            raise RuntimeError(f"the emulated process ended with status {status}") from None
        except BaseException:
            self.close()
            raise
        if kind == "error":
            raise RuntimeError(f"in the emulated process:\n{content}")
        return content

    def close(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._connection.close()
        self._process = self._connection = None

    def _start(self):
        self._connection, other_end = Pipe()
        qemu = [FOLDER / "qemu-aarch64-static", "-cpu", self._cpu, "-L", FOLDER / "root"]
        python = [FOLDER / "root/usr/bin/python3.11", "-S", "-m", "tests.support.arm_guest", str(other_end.fileno())]
        flags = ["--cross-compile"] if self._cross_compiles else []
        env = {
            "PYTHONPATH": str(FOLDER / "site-packages"),
            "CLUSTERCTL_CACHE": os.path.abspath(cache_folder()),
            "PYTHONUNBUFFERED": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        with other_end:
            self._process = subprocess.Popen([*qemu, *python, *flags], cwd=ROOT, env=env, pass_fds=[other_end.fileno()])
