"""Start a cluster's reaper and follow its events, for `up` and `Cluster`. Nothing of `cluster` is imported here."""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Self, cast

import msgspec

from clusterctl.errors import UsageError
from clusterctl.launch.reaper import DETACH
from clusterctl.launch.spec import SECRET_VARIABLES, Event, LaunchSpec
from clusterctl.launch.state import Serving, StateFolder
from llm_engine.spec.errors import StartError

FOLDER_VARIABLES = ("CLUSTERCTL_CACHE", "HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH", "RAY_AUTH_TOKEN_PATH")
OTEL_FILE_VARIABLES = tuple(
    f"OTEL_EXPORTER_OTLP_{signal}{file}"
    for signal in ("", "TRACES_")
    for file in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
)


class Launch:
    """A launched cluster, which ends at once when this scope or this process does, unless it was detached."""

    def __init__(self, spec: LaunchSpec) -> None:
        self.folder = folder = StateFolder(spec.options.name)
        self._stopping = self._detached = False
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            folder.path.chmod(0o700)
            with folder.lock_file.open("w") as lock:
                self._take_over(lock)
                with (folder.logs / "stderr.log").open("ab") as stderr:
                    self._reaper = subprocess.Popen(
                        [sys.executable, "-P", "-m", "clusterctl.launch.reaper", folder.name],
                        cwd=folder.path,
                        env=_environment(),
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=stderr,
                        pass_fds=[lock.fileno()],  # so the reaper holds the lock for as long as it lives
                        start_new_session=True,
                    )
        except OSError as error:
            raise UsageError(f"cannot use {folder.path}: {error.strerror}; set $CLUSTERCTL_HOME") from error
        self._commands, self._events = cast(IO[bytes], self._reaper.stdin), cast(IO[bytes], self._reaper.stdout)
        self._send(msgspec.json.encode(spec) + b"\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()
        if not self._detached:
            self._reaper.wait()
        self._events.close()

    def events(self) -> Iterator[Event]:
        """Yield the cluster's events until it has ended. Raise StartError if it failed."""
        failure = None
        for line in self._events:
            event = msgspec.json.decode(line, type=Event)
            if event.kind == "failed":
                failure = event.text
            else:
                yield event
        if self._reaper.wait() and not self._stopping:
            # On a full disk any part may be the first to fail, and none can log why.
            causes = "; ".join(filter(None, (failure, self.folder.full_disk())))
            raise StartError(causes or f"the cluster ended unexpectedly; see `{self.folder.command('logs')}`")

    def serving(self) -> Serving:
        """Return the cluster's endpoints. Call it after the `ready` event."""
        state = self.folder.read()
        if not state or not state.serving:
            raise StartError(f"the cluster ended as soon as it was ready; see `{self.folder.command('logs')}`")
        return state.serving

    def detach(self) -> None:
        """Let the cluster outlive this process."""
        self._send(DETACH)
        self._detached = True

    def stop(self) -> None:
        """Begin an orderly stop."""
        self._stopping = True
        self._reaper.terminate()

    def abort(self) -> None:
        """Have every process killed at once, unless the cluster was detached."""
        with suppress(BrokenPipeError):
            self._commands.close()

    def _send(self, line: bytes) -> None:
        with suppress(BrokenPipeError):
            self._commands.write(line)
            self._commands.flush()

    def _take_over(self, lock: IO[str]) -> None:
        """Lock the state folder, remove what a killed cluster left, and set the last run's logs aside."""
        folder = self.folder
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"cluster {folder.name!r} is running already; stop it with `{folder.command('down')}`, "
                "or give this one another --name"
            ) from None
        with suppress(UsageError):
            if stale := folder.read():
                folder.forget(stale.run_folder)
        if folder.logs.exists():
            shutil.rmtree(previous := folder.logs.with_name("logs.previous"), ignore_errors=True)
            folder.logs.rename(previous)
        if cause := folder.full_disk():
            raise UsageError(cause)
        folder.logs.mkdir()
        for secret_file in (folder.admin_key_file, folder.dashboard_token_file):
            secret_file.touch(mode=0o600)


def _environment() -> dict[str, str]:
    """Return the cluster's environment: no secrets, and absolute paths, since it runs in another folder."""
    environment = {name: value for name, value in os.environ.items() if name not in SECRET_VARIABLES}
    for name in FOLDER_VARIABLES + OTEL_FILE_VARIABLES:
        if environment.get(name):
            environment[name] = os.path.abspath(os.path.expanduser(environment[name]))
    environment["PATH"] = os.pathsep.join(map(os.path.abspath, os.get_exec_path()))
    return environment
