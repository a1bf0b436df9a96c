"""Several commands share these flags."""

from typing import Annotated, Any

import typer

from clusterctl.launch.times import TimeRule
from llm_engine.spec.durations import is_bare_number

Name = Annotated[str, typer.Option("--name", metavar="NAME", help="Use this machine's cluster of this name.")]
Address = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="HOST:PORT",
        help="Use the cluster at this gRPC address. The default is $CLUSTERCTL_ADDRESS.",
    ),
]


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
