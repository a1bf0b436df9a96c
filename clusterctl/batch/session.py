"""Run the lines of an input file that its output file lacks."""

import asyncio
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from clusterctl.batch.backlog import Backlog
from clusterctl.batch.lines import Line
from clusterctl.batch.progress import BatchProgress
from clusterctl.batch.results import LineFailure, LineResponse, MixedWeightsError, OutputWeights, open_results
from clusterctl.batch.runner import Runner
from clusterctl.bench.client import Server
from clusterctl.errors import UsageError


def run_batch(source: Path, output: Path, server: Server, concurrency: int | None, reconnect_timeout_s: float) -> None:
    """Return once every line has its result. Raises UsageError if the run cannot begin, or cannot go on."""
    if os.path.exists(source) and os.path.exists(output) and source.samefile(output):
        raise UsageError(f"--output is the same file as the input, {source}; name another")
    weights = OutputWeights(output)
    try:
        with (
            closing(Backlog(source)) as backlog,
            open_results(output) as results,
            BatchProgress(backlog.total, *backlog.resume(results, weights)) as progress,
            closing(backlog.pending()) as lines,
        ):

            def record(line: Line, response: LineResponse | None, failure: LineFailure | None) -> None:
                if response:
                    weights.add(line.model, response.weights_id, "the cluster")
                results.write(line, response, failure)
                progress.add(line, response, failure)

            try:
                asyncio.run(Runner(server, record, concurrency, reconnect_timeout_s).run(lines))
                results.check_unchanged()
            except MixedWeightsError:
                raise
            except UsageError as error:
                raise UsageError(f"{error}; the same command goes on from here") from None
    except sqlite3.OperationalError as error:
        is_full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
        remedy = "make room, or set $TMPDIR" if is_full else "set $TMPDIR to a folder that can be written"
        raise UsageError(f"cannot keep a temporary copy of {source} ({error}); {remedy}") from None
