"""Launch the store servers that the cluster owns, and make sure that they exit with it."""

import importlib.metadata
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kv_store.spec import StoreSpec
from llm_engine.planning.host_memory import STORE_HEADROOM
from llm_engine.spec.errors import StartError

# The pipe closes when this process exits, even by SIGKILL. `kill 0` ends the reaper's process group.
_REAPER_SCRIPT = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"; kill -KILL 0'


@dataclass(frozen=True)
class ServerCommand:
    arguments: tuple[str, ...]
    settings: str = field(default="", repr=False)  # These go to standard input, which other users cannot read.


class Reaper:
    """The owner of a private folder, and perhaps of a server in it. It removes both when this process exits.

    The server has its own process group, so that Ctrl-C leaves it to serve while the cluster drains.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER_SCRIPT, "clusterctl-store-reaper", folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self.server: subprocess.Popen[bytes] | None = None

    def launch(self, command: ServerCommand) -> None:
        with (self._folder / "log").open("wb") as log:
            self.server = subprocess.Popen(
                command.arguments,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                process_group=self._shell.pid,
            )
        assert self.server.stdin
        with self.server.stdin, suppress(BrokenPipeError):
            self.server.stdin.write(command.settings.encode())

    def last_log_line(self) -> str:
        lines = (self._folder / "log").read_text(errors="replace").strip().splitlines()
        return lines[-1] if lines else "it printed nothing"

    def close(self) -> None:
        if self.server:
            self.server.kill()  # It holds nothing worth saving, and may be stopped.
            self.server.wait()
        self._shell.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)  # Someone may have killed the reaper.


def server_bytes(capacity_bytes: int) -> int:
    """Return a server's memory limit. It has headroom, because memory fragments and deletes can lag behind puts."""
    return int(capacity_bytes * STORE_HEADROOM) + (32 << 20)


def find_vineyardd() -> Path | None:
    try:
        return Path(str(importlib.metadata.distribution("vineyard-bdist").locate_file("vineyard/bdist/vineyardd")))
    except importlib.metadata.PackageNotFoundError:
        return None


def vineyard_launch(spec: StoreSpec, socket: Path) -> ServerCommand:
    program = find_vineyardd()
    if program is None:
        raise StartError("Vineyard is not installed (it needs Linux and Python 3.12 or older); use --store auto")
    # By default it would open an unauthenticated port on all addresses, and leave logs in /tmp.
    flags = ("--meta=local", "--rpc=false", "--logtostderr")
    return ServerCommand((str(program), f"--socket={socket}", f"--size={server_bytes(spec.capacity_bytes)}", *flags))


def valkey_launch(spec: StoreSpec, socket: Path) -> ServerCommand:
    program = shutil.which("valkey-server")
    if program is None:
        raise StartError(
            "valkey-server is not on PATH; install it (`conda install -c conda-forge valkey-server`, "
            "`apt install valkey-server` or `brew install valkey`), or use --store auto"
        )
    settings = (
        "port 0",
        f"unixsocket {socket.name}",  # This is relative to its working folder, whose path would need quoting.
        "unixsocketperm 600",
        f"requirepass {spec.password}",
        'save ""',
        "appendonly no",
        f"maxmemory {server_bytes(spec.capacity_bytes)}",
        "maxmemory-policy noeviction",  # The ledger knows what is leased, and Valkey does not.
    )
    return ServerCommand((str(Path(program).absolute()), "-"), "\n".join(settings) + "\n")
