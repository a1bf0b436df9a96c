"""The `clusterctl` command: list the subcommands, and turn their errors into one line."""

import os
import sys
from io import TextIOWrapper
from typing import Annotated

# `python -m` puts the working folder first on the path, where a user's router.py would shadow ours.
if __name__ == "__main__" and sys.path[0] == os.getcwd():
    del sys.path[0]

import typer

from clusterctl.commands.batch import batch
from clusterctl.commands.bench import bench
from clusterctl.commands.cache import cache
from clusterctl.commands.chat import chat
from clusterctl.commands.dashboard import dashboard
from clusterctl.commands.disk_cache import disk_cache
from clusterctl.commands.doctor import doctor
from clusterctl.commands.down import down
from clusterctl.commands.drain import drain
from clusterctl.commands.generate import generate
from clusterctl.commands.list_clusters import list_clusters
from clusterctl.commands.logs import logs
from clusterctl.commands.lora import lora
from clusterctl.commands.model import model
from clusterctl.commands.parsing import Command, CommandGroup
from clusterctl.commands.reload import reload
from clusterctl.commands.requests import cancel, requests
from clusterctl.commands.scale import scale
from clusterctl.commands.status import status
from clusterctl.commands.up import up
from clusterctl.errors import UsageError
from llm_engine.spec.errors import RequestError, StartError

# Rich's tables would cut long flag names in a narrow terminal, so the help is plain text.
app = typer.Typer(cls=CommandGroup, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"clusterctl {version('clusterctl')}")
        raise typer.Exit


@app.callback()
def clusterctl(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Serve Hugging Face models from a disaggregated prefill/decode cluster."""


for command in (
    *(up, status, generate, chat, batch, bench),
    *(requests, cancel, logs, dashboard, doctor, scale, drain, reload, down),
):
    app.command(cls=Command)(command)
app.command("list", cls=Command)(list_clusters)
app.add_typer(cache, name="cache")
app.add_typer(disk_cache, name="disk-cache")
app.add_typer(model, name="model")
app.add_typer(lora, name="lora")


def main() -> None:
    """Run the command line, and exit with its status."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # answers, names and paths hold what a locale may not encode
    try:
        sys.exit(app(prog_name="clusterctl", standalone_mode=False))
    except typer.Abort:
        sys.exit(1)
    except typer.TyperException as error:  # Typer would print the usage too
        if sys.argv[1:2] == ["serve"]:
            typer.echo("error: there is no `serve`; use `clusterctl up --model MODEL`", err=True)
        elif message := " ".join(error.format_message().split()):
            typer.echo(f"error: {message} (see --help)", err=True)
        sys.exit(error.exit_code)
    except (UsageError, StartError, RequestError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")


if __name__ == "__main__":
    main()
