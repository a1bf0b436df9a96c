"""The flags of `clusterctl batch`, whose work `clusterctl.batch` does."""

from pathlib import Path
from typing import Annotated

import typer

from clusterctl.commands.options import Address, Name, time_option
from clusterctl.launch.options import TimeRule
from clusterctl.launch.state import DEFAULT_NAME

_RECONNECT_TIMEOUT = TimeRule(allows_zero=True, max_s=1e6)


def batch(
    source: Annotated[Path, typer.Argument(metavar="IN", help="Read the requests from this JSONL file.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="Append the results to this file.")],
    concurrency: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Run at most N lines at once. The default is what the cluster can take."),
    ] = None,
    reconnect_timeout: Annotated[
        float, time_option("--reconnect-timeout", "Stop if the cluster is away for this long.", _RECONNECT_TIMEOUT)
    ] = 30,
    name: Name = DEFAULT_NAME,
    address: Address = None,
) -> None:
    """Run a file of requests in OpenAI's batch format. Run it again to do the lines that the output lacks."""
    from clusterctl.batch.session import run_batch
    from clusterctl.bench.target import cluster_server

    try:
        run_batch(source, output, cluster_server(name, address, None), concurrency, reconnect_timeout)
    except KeyboardInterrupt:
        typer.echo("The batch was interrupted; the same command goes on from here.", err=True)
        raise typer.Exit(130) from None
