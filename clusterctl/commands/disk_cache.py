"""`clusterctl disk-cache` shows and prunes this machine's packed weights and compiled kernels."""

import json
import time
from itertools import groupby
from typing import Annotated, Any

import typer

from clusterctl.commands.options import Json, time_option
from clusterctl.commands.parsing import Command, CommandGroup
from clusterctl.errors import UsageError
from clusterctl.launch.options import TimeRule
from llm_engine.disk_cache import cache_folder
from llm_engine.spec.sizes import format_size, parse_size

disk_cache = typer.Typer(cls=CommandGroup, help="Inspect and prune this machine's packed weights and compiled kernels.")


@disk_cache.command(cls=Command)
def show(as_json: Json = False) -> None:
    """Show what the disk cache holds, and its limit."""
    from rich.console import Console
    from rich.table import Table

    from llm_engine.disk_cache_pruning import SIZE_VARIABLE, cache_files, paths_in_use, size_limit_bytes, total_bytes

    files, in_use, limit_bytes = cache_files(), paths_in_use(), size_limit_bytes()
    entries: list[dict[str, Any]] = []
    labelled = sorted((file.topic, file.label, file) for file in files)
    for (topic, label), group in groupby(labelled, key=lambda each: each[:2]):
        members = [file for _, _, file in group]
        entries.append(
            {
                "kind": topic,
                "label": label,
                "files": len(members),
                "size_bytes": total_bytes(members),
                "used_at": max(file.used_at for file in members),
                "in_use": any(file.path in in_use for file in members),
            }
        )
    entries.sort(key=lambda entry: -entry["size_bytes"])
    if as_json:
        sizes = {"size_bytes": total_bytes(files), "limit_bytes": limit_bytes}
        print(json.dumps({"folder": str(cache_folder()), **sizes, "entries": entries}, indent=2))
        return
    size, limit = format_size(total_bytes(files)), format_size(limit_bytes)
    print(f"{cache_folder()} holds {size}. Its limit is {limit}, which ${SIZE_VARIABLE} changes.")
    table = Table("Kind", "Of", "Files", "Size", "Last used", box=None, pad_edge=False)
    for entry in entries:
        used = "in use" if entry["in_use"] else time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["used_at"]))
        table.add_row(entry["kind"], entry["label"], f"{entry['files']:,}", format_size(entry["size_bytes"]), used)
    if entries:
        Console(markup=False).print(table)


@disk_cache.command(cls=Command)
def prune(
    to: Annotated[
        str | None, typer.Option("--to", metavar="SIZE", help="Stop once the cache is this small, such as 10GiB.")
    ] = None,
    unused_for: Annotated[
        float | None,
        time_option(
            "--unused-for", "Remove only what has not been used for this long, such as 30d.", TimeRule(max_s=1e9)
        ),
    ] = None,
) -> None:
    """Remove what no process is using, the least recently used first. A later start makes again what it needs."""
    from llm_engine import disk_cache_pruning as pruning

    try:
        to_bytes = 0 if to is None else parse_size(to)
    except ValueError as error:
        raise UsageError(f"--to: {error}") from None
    removed = pruning.prune(to_bytes, unused_for or 0)
    freed, left = (format_size(pruning.total_bytes(files)) for files in (removed, pruning.cache_files()))
    print(f"Removed {len(removed):,} files of {freed}; {left} is left.")
