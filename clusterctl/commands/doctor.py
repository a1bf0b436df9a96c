"""`clusterctl doctor` takes the flags of `up`, and runs the checks of `clusterctl.launch.doctor` on them."""

import subprocess
import sys
from typing import Any

import msgspec
import typer

from clusterctl.commands.options import with_flags
from clusterctl.commands.up import UP_FLAGS, ConfigFile, spec_from_flags


@with_flags(UP_FLAGS)
def doctor(config: ConfigFile = None, **flags: Any) -> None:
    """Check that `up` can start with the same flags, and say what to do if not. It downloads the model as `up` does."""
    spec = spec_from_flags(flags, config)
    # In a process of its own, where a user's router.py or cluster.py cannot shadow ours.
    checked = subprocess.run([sys.executable, "-P", "-m", "clusterctl.launch.doctor"], input=msgspec.json.encode(spec))
    if checked.returncode < 0:
        typer.echo(f"error: the checks ended with signal {-checked.returncode}; is there enough memory?", err=True)
    raise typer.Exit(1 if checked.returncode else 0)
