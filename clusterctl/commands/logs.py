"""`clusterctl logs` prints the log files in a cluster's state folder."""

import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from clusterctl.commands.log_reader import LogReader
from clusterctl.commands.options import Name
from clusterctl.errors import UsageError
from clusterctl.launch.state import DEFAULT_NAME, StateFolder

FOLLOW_EVERY_S = 0.25


def logs(
    worker: Annotated[
        str | None, typer.Argument(metavar="SOURCE", help="Print only this log: a worker's id, router or supervisor.")
    ] = None,
    request: Annotated[str | None, typer.Option(metavar="ID", help="Print only the lines about this request.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing new lines, until Ctrl-C.")] = False,
    name: Name = DEFAULT_NAME,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", metavar="N", min=0, help="Start with the last N records.")
    ] = None,
) -> None:
    """Print the logs, merged by time. Those of dead workers and of a cluster that has stopped are kept."""
    folder = StateFolder(name)
    reader = LogReader(folder.logs, worker, request)
    if not (sources := reader.sources()):
        raise UsageError(f"cluster {name!r} has no logs in {folder.logs}; start it with `{folder.command('up')}`")
    if worker and worker not in sources:
        raise UsageError(f"there is no log of {worker!r}; choose from {', '.join(sources)}")
    records = list(reader.new_records())
    if request and not records and not follow:
        raise UsageError(f"no log line is about the request {request!r}; give its id or its X-Request-Id")
    _print(deque(records, maxlen=tail))
    while follow:
        time.sleep(FOLLOW_EVERY_S)
        _print(reader.new_records())


@contextmanager
def following_logs(folder: StateFolder) -> Iterator[None]:
    """Print the cluster's logs from a thread while the block runs, and the rest of them when it ends."""
    reader, ended = LogReader(folder.logs), threading.Event()

    def follow() -> None:
        while not ended.wait(FOLLOW_EVERY_S):
            _print(reader.new_records())
        _print(reader.new_records())

    (thread := threading.Thread(target=follow, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _print(records: Iterable[bytes]) -> None:
    sys.stdout.buffer.writelines(records)
    sys.stdout.buffer.flush()
