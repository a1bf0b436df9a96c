"""The flags that several commands share."""

from typing import Annotated

import typer

Name = Annotated[str, typer.Option("--name", help="Which of this machine's clusters.")]
Address = Annotated[
    str | None,
    typer.Option(
        "--address", metavar="HOST:PORT", help="The gRPC address of a cluster elsewhere. Default: $CLUSTERCTL_ADDRESS."
    ),
]
