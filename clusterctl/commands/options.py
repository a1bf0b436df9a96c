"""The flags that several commands share."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clusterctl.launch.options import TimeRule
from clusterctl.launch.state import locate
from llm_engine.spec.durations import is_bare_number

if TYPE_CHECKING:
    from clusterctl.sdk.admin_client import AdminClient

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Name = Annotated[str, typer.Option("--name", metavar="NAME", help="Use this machine's cluster of this name.")]
OwnModel = Annotated[
    str, typer.Option("--model", metavar="NAME", help="Apply it to this model. A cluster of several needs this.")
]
Address = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="HOST:PORT",
        help="Use the cluster at this gRPC address. The default is $CLUSTERCTL_ADDRESS.",
    ),
]


def open_admin(name: str, address: str | None) -> "AdminClient":
    """Return a client of the cluster that `--name` and `--address` choose."""
    from clusterctl.sdk.admin_client import AdminClient  # gRPC is slow to import.

    return AdminClient(locate(name, address))


def with_flags(flags: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Give a command these flags, by name and annotation, as its `**` parameter. Each is None unless it is given."""

    def decorate(command: Any) -> Any:
        *parameters, _ = inspect.signature(command).parameters.values()
        for name, kind in flags.items():
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind))
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def time_option(flag: str, description: str, rule: TimeRule, panel: str | None = None, needs_unit: bool = False) -> Any:
    """Make a flag that takes a time. The command gets it in seconds."""

    def parse(value: str | float) -> float:
        if needs_unit and is_bare_number(value):
            raise typer.BadParameter(f"give it a unit, as in {value}ms or {value}s")
        try:
            return rule.read(value)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    bare = "It needs a unit, as in 80ms." if needs_unit else "A bare number is seconds."
    return typer.Option(flag, parser=parse, metavar="TIME", help=f"{description} {bare}", rich_help_panel=panel)
