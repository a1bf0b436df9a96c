"""`clusterctl drain` moves the requests off one worker, or off all those of a Ray node."""

from typing import Annotated

import typer

from clusterctl.commands.options import Address, Name, open_admin
from clusterctl.errors import UsageError
from clusterctl.launch.state import DEFAULT_NAME


def drain(
    worker: Annotated[
        str | None, typer.Argument(metavar="WORKER", help="Drain the worker with this id, such as decode-0.")
    ] = None,
    node: Annotated[
        str | None,
        typer.Option(metavar="HOST|ID", help="Drain every worker of this Ray node, and place no more on it."),
    ] = None,
    name: Name = DEFAULT_NAME,
    address: Address = None,
) -> None:
    """Move a worker's requests to the others, with their KV, and return once its replacement serves."""
    if (worker is None) == (node is None):
        raise UsageError("name either a worker or a --node")
    with open_admin(name, address) as admin:
        if node is not None:
            workers = admin.drain_node(node)
            print(f"{node} is empty." + (f" Serving elsewhere: {', '.join(workers)}." if workers else ""))
        elif worker is not None:
            admin.drain(worker)
            print(f"{worker} is drained, and its replacement serves.")
