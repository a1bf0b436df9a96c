"""How each store server that we own is launched, and what makes it go when we do."""

import importlib.metadata
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kv_store.spec import StoreSpec
from llm_engine.spec.errors import StartError

# The pipe ends when we do, however we do. `kill 0` takes the keeper's process group.
_KEEPER_SCRIPT = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"; kill -KILL 0'


@dataclass(frozen=True)
class Launch:
    arguments: tuple[str, ...]
    settings: str = field(default="", repr=False)  # for the standard input, where other users cannot read it


class Reaper:
    """A private folder, and perhaps a server in it. Neither outlives this process.

    They have their own process group, so that Ctrl-C leaves them to serve while the cluster drains.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER_SCRIPT, "clusterctl-store-keeper", folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self.server: subprocess.Popen[bytes] | None = None

    def launch(self, launch: Launch) -> None:
        with (self._folder / "log").open("wb") as log:
            self.server = subprocess.Popen(
                launch.arguments,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                process_group=self._shell.pid,
            )
        assert self.server.stdin
        with self.server.stdin, suppress(BrokenPipeError):
            self.server.stdin.write(launch.settings.encode())

    def last_words(self) -> str:
        lines = (self._folder / "log").read_text(errors="replace").strip().splitlines()
        return lines[-1] if lines else "it printed nothing"

    def close(self) -> None:
        if self.server:
            self.server.kill()  # it holds nothing worth saving, and may be stopped
            self.server.wait()
        self._shell.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)  # in case someone killed the keeper


def server_bytes(capacity_bytes: int) -> int:
    """More than the ledger hands out: memory fragments, and deletes land a moment after the puts that need them."""
    return capacity_bytes * 3 // 2 + (32 << 20)


def find_vineyardd() -> Path | None:
    try:
        return Path(str(importlib.metadata.distribution("vineyard-bdist").locate_file("vineyard/bdist/vineyardd")))
    except importlib.metadata.PackageNotFoundError:
        return None


def vineyard_launch(spec: StoreSpec, socket: Path) -> Launch:
    program = find_vineyardd()
    if program is None:
        raise StartError("Vineyard is not installed (it needs Linux and Python 3.12 or older); use --store auto")
    # By default it would open an unauthenticated port on all addresses, and leave logs in /tmp.
    flags = ("--meta=local", "--rpc=false", "--logtostderr")
    return Launch((str(program), f"--socket={socket}", f"--size={server_bytes(spec.capacity_bytes)}", *flags))


def valkey_launch(spec: StoreSpec, socket: Path) -> Launch:
    program = shutil.which("valkey-server")
    if program is None:
        raise StartError(
            "valkey-server is not on PATH; install it (`conda install -c conda-forge valkey-server`, "
            "`apt install valkey-server` or `brew install valkey`), or use --store auto"
        )
    settings = (
        "port 0",
        f"unixsocket {socket.name}",  # in its working folder, whose path would need quoting
        "unixsocketperm 600",
        f"requirepass {spec.password}",
        'save ""',
        "appendonly no",
        f"maxmemory {server_bytes(spec.capacity_bytes)}",
        "maxmemory-policy noeviction",  # the ledger knows what is leased; Valkey does not
    )
    return Launch((str(Path(program).absolute()), "-"), "\n".join(settings) + "\n")
