"""`clusterctl list` shows this user's clusters on this machine."""

import json
from typing import Any

from clusterctl.commands.options import Json
from clusterctl.errors import UsageError
from clusterctl.launch.state import StateFolder


def list_clusters(as_json: Json = False) -> None:
    """List your clusters on this machine. One that has stopped still has its logs and pins."""
    from rich.console import Console
    from rich.table import Table

    found = [_describe(folder) for folder in StateFolder.all()]
    if as_json:
        print(json.dumps(found, indent=2))
    elif not found:
        print("No cluster has run here; start one with `clusterctl up`.")
    else:
        table = Table("Name", "State", "HTTP", "gRPC", box=None, pad_edge=False)
        for each in found:
            table.add_row(*each.values())
        Console(markup=False).print(table)


def _describe(folder: StateFolder) -> dict[str, Any]:
    row: dict[str, Any] = {"name": folder.name, "state": "stopped", "http": None, "grpc": None}
    try:
        state = folder.read()
    except UsageError:
        return row | {"state": "unreadable"}
    if not state or not state.reaper.find():
        return row
    if not state.serving:
        return row | {"state": "starting"}
    return row | {"state": "serving", "http": state.serving.http, "grpc": state.serving.grpc}
