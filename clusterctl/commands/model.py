"""`clusterctl model` adds, updates, rolls back, removes and lists the models of a running cluster."""

import json
import sys
from typing import Annotated, Any

import typer

from clusterctl.commands.options import Address, Json, Name, open_admin, with_flags
from clusterctl.commands.parsing import Command, CommandGroup
from clusterctl.commands.up import MODEL_FLAGS, given_flags
from clusterctl.errors import UsageError
from clusterctl.launch.state import DEFAULT_NAME

model = typer.Typer(cls=CommandGroup, help="Change the cluster's models while it serves.")

NamedModel = Annotated[
    str,
    typer.Argument(metavar="NAME=MODEL", help="MODEL is a hub id, or a folder or a GGUF file on the host of `up`."),
]
UpdatedModel = Annotated[
    str, typer.Argument(metavar="NAME[=MODEL]", help="MODEL is as for `model add`, and resets --revision.")
]
ServedName = Annotated[str, typer.Argument(metavar="NAME", help="This is a name that `model list` shows.")]


@model.command(cls=Command)
@with_flags(MODEL_FLAGS)
def add(named_model: NamedModel, name: Name = DEFAULT_NAME, address: Address = None, **flags: Any) -> None:
    """Serve one more model, and return once it serves. The flags of `up` are the defaults."""
    served_name, source = _split(named_model)
    with open_admin(name, address) as admin:
        _say_starting(source)
        _print_serving(admin.add_model(served_name, source, given_flags(flags)))


@model.command(cls=Command)
@with_flags(MODEL_FLAGS)
def update(named_model: UpdatedModel, name: Name = DEFAULT_NAME, address: Address = None, **flags: Any) -> None:
    """Give a name other weights or settings, with no downtime. Flags that are left out stay."""
    served_name, source = _split(named_model) if "=" in named_model else (named_model, None)
    with open_admin(name, address) as admin:
        _say_starting(source or served_name)
        _print_serving(admin.update_model(served_name, source, given_flags(flags)))


@model.command(cls=Command)
def rollback(served_name: ServedName, name: Name = DEFAULT_NAME, address: Address = None) -> None:
    """Go back to what a name had before its last update or rollback."""
    with open_admin(name, address) as admin:
        _print_serving(admin.rollback_model(served_name))


@model.command(cls=Command)
def remove(served_name: ServedName, name: Name = DEFAULT_NAME, address: Address = None) -> None:
    """Stop serving a model. Its open streams finish."""
    with open_admin(name, address) as admin:
        admin.remove_model(served_name)
    print(f"removed {served_name}")


@model.command("list", cls=Command)
def list_models(as_json: Json = False, name: Name = DEFAULT_NAME, address: Address = None) -> None:
    """List the models. The first answers a request that names none."""
    from rich.console import Console
    from rich.table import Column, Table

    with open_admin(name, address) as admin:
        models = admin.models()
    if as_json:
        print(json.dumps(models, indent=2))
        return
    titles = "Name", "State", "Task", "Workers", "Fingerprint", "Model"
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for each in models:
        workers = f"{each['prefill']} + {each['decode']}"
        table.add_row(each["name"], each["state"], each["task"], workers, each["system_fingerprint"], each["model"])
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 10_000)
    console.print(table)
    for each in models:
        if each["last_error"]:
            print(f"The last wake of {each['name']} failed: {each['last_error']}")


def _split(text: str) -> tuple[str, str]:
    served_name, _, source = (part.strip() for part in text.partition("="))
    if not (served_name and source):
        raise UsageError(f"a model is given as NAME=MODEL, such as chat=./checkpoint, and not as {text!r:.200}")
    return served_name, source


def _say_starting(source: str) -> None:
    if sys.stderr.isatty():
        print(f"Starting {source}; `clusterctl logs --follow` shows how far it is.", file=sys.stderr)


def _print_serving(served: dict[str, Any]) -> None:
    for note in served["notes"]:
        print(note, file=sys.stderr)
    print(f"serving {served['model']} as {served['name']}, with the fingerprint {served['system_fingerprint']}")
