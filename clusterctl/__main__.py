"""The `clusterctl` command."""

import os
import sys

# `python -m` puts the working folder first on the path, where a user's router.py would shadow ours.
if __name__ == "__main__" and sys.path[0] == os.getcwd():
    sys.path.append(sys.path.pop(0))

import typer

from clusterctl.commands.cache import cache
from clusterctl.commands.chat import chat
from clusterctl.commands.generate import generate
from clusterctl.errors import UsageError
from llm_engine.spec.errors import RequestError, StartError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def clusterctl() -> None:
    """Serve a Hugging Face model from a disaggregated prefill/decode cluster."""


app.command()(generate)
app.command()(chat)
app.add_typer(cache, name="cache")


def main() -> None:
    try:
        app(prog_name="clusterctl")
    except (UsageError, StartError, RequestError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")


if __name__ == "__main__":
    main()
