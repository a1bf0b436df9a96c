"""Start each server on a free loopback port, run the workloads on it, and stop it."""

import asyncio
import ctypes.util
import http.client
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.yardstick import Figures
from benchmarks.yardstick.model import Model
from benchmarks.yardstick.peers import GGUF_FORMATS, NO_TELEMETRY, OPENVINO_FORMATS, ROOT, Peers
from benchmarks.yardstick.report import instruction_sets
from benchmarks.yardstick.workloads import Workload, measure

START_TIMEOUT_S, STOP_TIMEOUT_S = 1200, 45
Command = Sequence[str | Path]


@dataclass(frozen=True)
class Round:
    """A round holds what each server is asked to do in its turn."""

    number: int
    workloads: Mapping[str, Workload]
    read_gb_per_s: float | None = None  # the peak rate just before the turn


@dataclass(frozen=True)
class HttpServer:
    """This server's command ends with the flag that takes its port."""

    command: Command
    ready_path: str
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: Path | None = None

    def run(self, turn: Round, log: Path, record: Callable[[Figures], None]) -> None:
        with self.serving(log) as url:
            asyncio.run(measure(url, list(turn.workloads.values()), turn.number, record))

    @contextmanager
    def serving(self, log: Path) -> Iterator[str]:
        """Run the server while the block does, and give its URL."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        with tempfile.TemporaryDirectory() as home:
            # A state folder of its own keeps the server apart from the clusters of the user.
            env = {"CLUSTERCTL_HOME": home, **self.env}
            with _running([*self.command, str(port)], log, env, self.cwd) as process:
                self._wait_until_ready(process, port)
                yield f"http://127.0.0.1:{port}"

    def _wait_until_ready(self, process: subprocess.Popen[bytes], port: int) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
                connection.request("GET", self.ready_path)
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.5)
        raise RuntimeError("the server did not start")


@dataclass(frozen=True)
class InProcess:
    """This program measures itself, and prints each set of figures as a line of JSON."""

    command: Callable[[Round], Command]
    env: Mapping[str, str] = field(default_factory=dict)

    def run(self, turn: Round, log: Path, record: Callable[[Figures], None]) -> None:
        with _running(self.command(turn), log, self.env, ROOT, capture=True) as process:
            for line in process.stdout or ():
                record(json.loads(line))
            if status := process.wait():
                raise RuntimeError(f"the program ended with status {status}")


@dataclass(frozen=True)
class Scored:
    """This server's sizes and divergence come from a process of its own, once, since they never change."""

    server: HttpServer
    scorer: InProcess

    def run(self, turn: Round, log: Path, record: Callable[[Figures], None]) -> None:
        if turn.number == 1:
            self.scorer.run(turn, log, record)
        if turn.workloads:
            self.server.run(turn, log, record)


Server = HttpServer | InProcess | Scored


@contextmanager
def _running(
    command: Command, log: Path, env: Mapping[str, str], cwd: Path | None, capture: bool = False
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program in its own process group, which ends with the block."""
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env={**inherited, **NO_TELEMETRY, **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if capture else output,
            stderr=output,
            process_group=0,
        )
    with process:
        try:
            yield process
        finally:
            try:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_TIMEOUT_S)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def peak(folder: Path) -> Server:
    """Compile the program that measures the peak rates, for this host and into this folder."""
    if not shutil.which("cc"):
        raise RuntimeError("there is no C compiler called cc; install gcc")
    program, source = folder / "peak", Path(__file__).with_name("peak.c")
    command: Command = ["cc", "-O2", "-march=native", "-fopenmp", source, "-o", program]
    compiler = subprocess.run(command, capture_output=True, text=True, check=False)
    if compiler.returncode:
        first_error = next((line for line in compiler.stderr.splitlines() if "error" in line), compiler.stderr)
        raise RuntimeError(f"they need an x86 processor with AVX2 and a cc with OpenMP, and cc said: {first_error}")
    return InProcess(lambda _: [program])


def limits(model: Model) -> Server:
    command: Command = [sys.executable, "-m", "benchmarks.yardstick.limits", model.folder]
    return InProcess(lambda turn: [*command, str(turn.read_gb_per_s)] if turn.read_gb_per_s else command)


def clusterctl(model: Path, flags: Sequence[str] = (), python: str | Path = sys.executable) -> HttpServer:
    """Serve with `clusterctl up`. Another checkout's Python runs outside this one, so that it imports its own code."""
    up: Command = [python, "-m", "clusterctl", "up", "--model", model, *flags]
    ports = ["--grpc-port", "0", "--dashboard-port", "0", "--http-port"]
    return HttpServer([*up, *ports], "/ready", cwd=None if python == sys.executable else Path(python).parent)


def this_checkout(model: Path, flags: Sequence[str], reference: Path | None) -> Server:
    """Serve with this checkout, and give the sizes of its weights and KV. Given a reference, also its divergence."""
    scoring: Command = ["--reference", reference] if reference else []
    scorer: Command = [sys.executable, "-m", "benchmarks.yardstick.clusterctl_engine", *scoring]
    return Scored(clusterctl(model, flags), InProcess(lambda _: [*scorer, "--model", model, *flags]))


def other_checkout(model: Path, python: Path, flags: Sequence[str]) -> Server:
    if not python.is_file():
        raise RuntimeError(f"{python} is not a file; give --baseline the Python of another checkout's environment")
    return clusterctl(model, flags, python.absolute())


def kv_pool_gib(model: Model, value_bytes: int) -> int:
    """Return the size of a peer's pool: 16,384 tokens, twice what `batch` or `long` needs, and at least 2 GiB."""
    return max(2, math.ceil(16384 * model.kv_values_per_token * value_bytes / 2**30))


def vllm(model: Model, peers: Peers, step_tokens: str | None) -> HttpServer:
    python, tcmalloc = peers.python("vllm"), ctypes.util.find_library("tcmalloc_minimal")
    if not tcmalloc:
        raise RuntimeError("vLLM is slow without tcmalloc; install it (libtcmalloc-minimal4 on Debian)")
    dtype, value_bytes = ("bfloat16", 2) if {"avx512_bf16", "bf16"} & set(instruction_sets()) else ("float32", 4)
    env = {
        "LD_PRELOAD": ":".join([tcmalloc, *map(str, python.parents[1].glob("lib/libiomp5.so"))]),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "VLLM_CPU_KVCACHE_SPACE": str(kv_pool_gib(model, value_bytes)),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }
    steps = (
        ["--max-num-batched-tokens", step_tokens, "--max-num-seqs", str(min(32, int(step_tokens)))]
        if step_tokens
        else []
    )
    serve: Command = [python.with_name("vllm"), "serve", model.folder, "--dtype", dtype, *steps]
    return HttpServer([*serve, "--host", "127.0.0.1", "--port"], "/health", env)


def llama_cpp(model: Model, peers: Peers, weight_format: str, reference: Path | None) -> Server:
    command = peers.llama_cpp_command(peers.gguf(model, weight_format))
    scoring: Command = ["--reference", reference] if reference else []
    # The divergence is the same in every round, so only the first measures it.
    return InProcess(lambda turn: [*command, *(scoring if turn.number == 1 else []), "--workloads", *turn.workloads])


def openvino(model: Model, peers: Peers, weight_format: str) -> Server:
    peer: Command = [peers.python("openvino"), "-m", "benchmarks.yardstick.openvino_peer"]
    command: Command = [*peer, peers.openvino_export(model, weight_format), "--cache-gb", str(kv_pool_gib(model, 2))]
    return InProcess(lambda turn: [*command, "--workloads", *turn.workloads], peers.openvino_env())


def named(name: str, model: Model, peers: Peers, reference: Path | None) -> Server:
    """Return the server that `--servers` calls by this name, after making the files that it needs."""
    match name.split("-", 1):
        case ["clusterctl"]:
            return this_checkout(model.folder, (), reference)
        case ["clusterctl", weight_format] if weight_format in GGUF_FORMATS:
            return this_checkout(peers.gguf(model, weight_format), ("--speculate", "off"), reference)
        case ["baseline"]:
            raise RuntimeError("baseline needs --baseline, with the Python of another checkout's environment")
        case ["vllm"]:
            return vllm(model, peers, None)
        case ["vllm", tokens] if tokens.isdecimal():
            return vllm(model, peers, tokens)
        case ["llama.cpp", weight_format] if weight_format in GGUF_FORMATS:
            return llama_cpp(model, peers, weight_format, reference)
        case ["openvino", weight_format] if weight_format in OPENVINO_FORMATS:
            return openvino(model, peers, weight_format)
    raise RuntimeError(f"there is no server called {name!r}; --help lists them")
