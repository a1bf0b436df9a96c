"""`clusterctl scale` resizes the prefill and decode pools of a running cluster."""

from typing import Annotated

import typer

from clusterctl.commands.options import Address, Name, OwnModel, open_admin
from clusterctl.errors import UsageError
from clusterctl.launch.state import DEFAULT_NAME


def scale(
    prefill: Annotated[int | None, typer.Option(metavar="N", help="Resize the prefill pool to N workers.")] = None,
    decode: Annotated[int | None, typer.Option(metavar="N", help="Resize the decode pool to N workers.")] = None,
    model: OwnModel = "",
    name: Name = DEFAULT_NAME,
    address: Address = None,
) -> None:
    """Change the sizes of a model's pools, while they serve."""
    if prefill is None and decode is None:
        raise UsageError("give --prefill, --decode or both")
    with open_admin(name, address) as admin:
        pools = admin.scale(prefill, decode, model)
        print(f"The pools have {pools['prefill']} prefill and {pools['decode']} decode workers.")
        for worker in admin.status()["workers"]:
            if worker["state"] == "restarting":
                print(f"{worker['id']} does not serve: {worker['last_error']}")
