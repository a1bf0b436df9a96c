"""Keep each named cluster's files in its state folder, and find a running cluster from them."""

import errno
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path

from platformdirs import user_state_path

from clusterctl.errors import UsageError
from clusterctl.launch.processes import ProcessId

STATE_VERSION = 1
REAPER_KEY = "keeper"  # what version 1 of state.json calls the reaper
DEFAULT_NAME = "default"
PROBE_BYTES = 256 << 10  # more than the files that a cluster removes as it ends


@dataclass(frozen=True)
class Endpoint:
    """What a client needs to reach a cluster."""

    grpc: str  # HOST:PORT
    http: str | None = None  # a URL; unknown for a cluster that was named by its address
    admin_key: str | None = field(default=None, repr=False)  # also opens every call that an API key opens
    tls_cert: str | None = None  # the PEM file to trust; None means no TLS


@dataclass(frozen=True)
class Serving:
    """The addresses that a cluster publishes once it is ready."""

    grpc: str
    http: str
    dashboard: str
    tls_cert: str | None
    metrics: str | None = None  # the URL of /metrics on --metrics-port


@dataclass(frozen=True)
class ClusterState:
    """The content of state.json, which exists while the cluster runs."""

    reaper: ProcessId  # stored under REAPER_KEY
    run_folder: str  # sockets and other files that end with the cluster
    stop_timeout_s: float  # the longest that an orderly stop takes
    serving: Serving | None = None


class StateFolder:
    """The files of one cluster. Only their owner may read them."""

    def __init__(self, name: str, path: Path | None = None) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
            raise UsageError(f"{name!r} cannot name a cluster; use up to 64 letters, digits, '.', '_' and '-'")
        self.name = name
        self.path = path or _home() / name
        self.logs = self.path / "logs"
        self.lock_file = self.path / "lock"
        self.admin_key_file = self.path / "admin.key"
        self.dashboard_token_file = self.path / "dashboard.token"
        self.responses_file = self.path / "responses.sqlite"
        self._state_file = self.path / "state.json"

    @classmethod
    def all(cls) -> list["StateFolder"]:
        """Return the folder of every cluster that this user has started here, by name."""
        return [cls(lock_file.parent.name) for lock_file in sorted(_home().glob("*/lock"))]

    def read(self) -> ClusterState | None:
        try:
            fields = json.loads(self._state_file.read_text())
            if fields["version"] != STATE_VERSION:
                raise UsageError(f"cluster {self.name!r} was started by another version of clusterctl; use that one")
            serving = fields["serving"] and Serving(**fields["serving"])
            return ClusterState(
                ProcessId(**fields[REAPER_KEY]), fields["run_folder"], fields["stop_timeout_s"], serving
            )
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"cannot read {self._state_file} ({error}); delete it if no cluster runs") from error

    def write(self, state: ClusterState) -> None:
        draft = self._state_file.with_suffix(".tmp")
        fields = asdict(state)
        draft.write_text(json.dumps({"version": STATE_VERSION, REAPER_KEY: fields.pop("reaper"), **fields}, indent=2))
        draft.replace(self._state_file)

    def forget(self, run_folder: str | Path) -> None:
        """Remove the files that mean nothing once the cluster's processes have ended."""
        shutil.rmtree(run_folder, ignore_errors=True)
        if (state := self.read()) and state.run_folder == str(run_folder):  # else they are a newer cluster's
            for path in (self.admin_key_file, self.dashboard_token_file, self._state_file):
                path.unlink(missing_ok=True)

    def full_disk(self) -> str | None:
        """Try a write, and return the cause and the remedy if the folder's disk, or the user's quota, is full."""
        try:
            with tempfile.TemporaryFile(dir=self.path) as probe:
                probe.write(bytes(PROBE_BYTES))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return f"the disk of {self.path} is full ({error.strerror}); make room, or set $CLUSTERCTL_HOME"
        return None

    def serving_state(self) -> tuple[ClusterState, Serving]:
        """Return the cluster's state and addresses, or raise UsageError if it does not serve."""
        state = self.read()
        if state is None or not state.reaper.find():
            names = sorted(
                path.parent.name for path in self.path.parent.glob("*/state.json") if path.parent != self.path
            )
            others = f", or choose {' or '.join(names)} with --name" if names else ""
            raise UsageError(
                f"no cluster named {self.name!r} is running; start one with `{self.command('up')}`{others}"
            )
        if state.serving is None:
            raise UsageError(f"cluster {self.name!r} is still starting; try again when `up` says that it serves")
        return state, state.serving

    def endpoint(self) -> Endpoint:
        """Return how to reach the cluster, or raise UsageError if it does not serve."""
        _, serving = self.serving_state()
        return Endpoint(serving.grpc, serving.http, self.admin_key_file.read_text(), serving.tls_cert)

    def command(self, verb: str) -> str:
        """Return what the user types to apply a command to this cluster."""
        return f"{_program()} {verb}" + ("" if self.name == DEFAULT_NAME else f" --name {self.name}")


def _home() -> Path:
    return Path(os.environ.get("CLUSTERCTL_HOME") or user_state_path("clusterctl")).expanduser().absolute()


def _program() -> str:
    """Return how to run us. We may not be on PATH, as after scripts/up, and Kubernetes has a clusterctl too."""
    script = Path(sys.executable).with_name("clusterctl")
    if not script.exists():
        return shlex.join([sys.executable, "-m", "clusterctl"])
    if (found := shutil.which("clusterctl")) and script.samefile(found):
        return "clusterctl"
    return shlex.quote(str(script.relative_to(Path.cwd()) if Path.cwd() in script.parent.parents else script))


def locate(name: str = DEFAULT_NAME, address: str | None = None) -> Endpoint:
    """Find the cluster at `address` (or $CLUSTERCTL_ADDRESS), else this user's cluster called `name`."""
    if address := address or os.environ.get("CLUSTERCTL_ADDRESS"):
        key = os.environ.get("CLUSTERCTL_ADMIN_KEY") or os.environ.get("CLUSTERCTL_API_KEY")
        return Endpoint(address, None, key or None, os.environ.get("CLUSTERCTL_TLS_CERT") or None)
    return StateFolder(name).endpoint()
