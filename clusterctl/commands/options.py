"""Several commands share these flags."""

from typing import Annotated, Any

import typer

from clusterctl.launch.times import TimeRule

Name = Annotated[str, typer.Option("--name", metavar="NAME", help="Use this machine's cluster of this name.")]
Address = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="HOST:PORT",
        help="Use the cluster at this gRPC address. The default is $CLUSTERCTL_ADDRESS.",
    ),
]


def time_option(flag: str, description: str, rule: TimeRule, panel: str | None = None) -> Any:
    """Make a flag that takes a time, with or without a unit. The command gets a number in the rule's unit."""

    def parse(value: str | float) -> float:
        try:
            return rule.read(value, flag)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    bare = f"A bare number is {'seconds' if rule.unit == 's' else 'milliseconds'}."
    return typer.Option(flag, parser=parse, metavar="TIME", help=f"{description} {bare}", rich_help_panel=panel)
