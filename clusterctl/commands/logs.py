"""`clusterctl logs` prints the log files in a cluster's state folder."""

import sys
import time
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
) -> None:
    """Print the logs, merged by time. Those of dead workers and of a cluster that has stopped are kept."""
    folder = StateFolder(name)
    reader = LogReader(folder.logs, worker, request)
    if not (sources := reader.sources()):
        raise UsageError(f"cluster {name!r} has no logs in {folder.logs}; start it with `{folder.command('up')}`")
    if worker and worker not in sources:
        raise UsageError(f"there is no log of {worker!r}; choose from {', '.join(sources)}")
    while True:
        records = list(reader.new_records())
        if request and not records and not follow:
            raise UsageError(f"no log line is about the request {request!r}; give its id or its X-Request-Id")
        sys.stdout.buffer.writelines(records)
        sys.stdout.buffer.flush()
        if not follow:
            return
        time.sleep(FOLLOW_EVERY_S)
