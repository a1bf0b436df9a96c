"""`clusterctl drain`."""

from typing import Annotated

import typer

from clusterctl.commands.options import Address, Name
from clusterctl.state import DEFAULT_NAME, locate


def drain(
    worker: Annotated[str, typer.Argument(help="Its id in `clusterctl status`, such as decode-0.")],
    name: Name = DEFAULT_NAME,
    address: Address = None,
) -> None:
    """Move a worker's requests to the others, with their KV, and replace it."""
    from clusterctl.admin_client import AdminClient

    with AdminClient(locate(name, address)) as admin:
        admin.drain(worker)
    print(f"{worker} is drained, and its replacement is starting.")
