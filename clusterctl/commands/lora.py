"""`clusterctl lora` adds, removes and lists the LoRA adapters of a running cluster."""

import json
from pathlib import Path
from typing import Annotated

import typer

from clusterctl.commands.options import Address, Json, Name, OwnModel, open_admin
from clusterctl.commands.parsing import Command, CommandGroup
from clusterctl.launch.state import DEFAULT_NAME
from clusterctl.launch.values import located_adapter

lora = typer.Typer(cls=CommandGroup, help="Change the cluster's LoRA adapters while it serves.")


@lora.command(cls=Command)
def add(
    adapter: Annotated[
        str, typer.Argument(metavar="NAME=PATH", help="PATH is a folder on the host of `up`, or a hub id.")
    ],
    model: OwnModel = "",
    name: Name = DEFAULT_NAME,
    address: Address = None,
) -> None:
    """Serve an adapter under a name, in place of any that has that name."""
    adapter_name, source = located_adapter(adapter, Path.cwd())
    with open_admin(name, address) as admin:
        added = admin.add_adapter(adapter_name, source, model)
    print(f"serving {added['name']}, of rank {added['rank']}, from {added['source']}")


@lora.command(cls=Command)
def remove(
    adapter: Annotated[str, typer.Argument(metavar="NAME", help="This is a name that `lora list` shows.")],
    name: Name = DEFAULT_NAME,
    address: Address = None,
) -> None:
    """Stop serving an adapter. Requests that already use it finish with it."""
    with open_admin(name, address) as admin:
        admin.remove_adapter(adapter)
    print(f"removed {adapter}")


@lora.command("list", cls=Command)
def list_adapters(as_json: Json = False, name: Name = DEFAULT_NAME, address: Address = None) -> None:
    """List the adapters that are served."""
    with open_admin(name, address) as admin:
        adapters = admin.adapters()
    if as_json:
        print(json.dumps(adapters, indent=2))
        return
    width = max((len(each["name"]) for each in adapters), default=0)
    for each in adapters:
        print(
            f"{each['name']:{width}}  rank {each['rank']:<3}  {each['id'][:12]}  {each['source']}  for {each['model']}"
        )
    if not adapters:
        print("No adapter is served.")
