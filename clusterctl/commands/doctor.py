"""`clusterctl doctor` takes the flags of `up`, and runs the checks of `clusterctl.launch.doctor` on them."""

import inspect
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec
import typer

from clusterctl.commands.up import up


def doctor(config: Path | None = None, **flags: Any) -> None:
    """Check that `up` can start with the same flags, and say what to do if not. It downloads the model as `up` does."""
    from clusterctl.launch.config import make_launch_spec

    spec = make_launch_spec({name: value for name, value in flags.items() if value not in (None, [])}, config)
    # In a process of its own, where a user's router.py or cluster.py cannot shadow ours.
    checked = subprocess.run([sys.executable, "-P", "-m", "clusterctl.launch.doctor"], input=msgspec.json.encode(spec))
    if checked.returncode < 0:
        typer.echo(f"error: the checks ended with signal {-checked.returncode}; is there enough memory?", err=True)
    raise typer.Exit(1 if checked.returncode else 0)


_parameters = [each for each in inspect.signature(up).parameters.values() if each.name not in ("detach", "follow_logs")]
doctor.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
doctor.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}
