"""`clusterctl requests` lists the requests that are under way, and `clusterctl cancel` ends them."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clusterctl.commands.options import Address, Json, Name, open_admin
from clusterctl.errors import UsageError
from clusterctl.launch.state import DEFAULT_NAME

if TYPE_CHECKING:
    from rich.table import Table

Record = dict[str, Any]


def requests(
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="List only this tenant's requests.")] = None,
    slowest: Annotated[
        bool, typer.Option("--slowest", help="List only the slowest requests that have lately ended.")
    ] = False,
    as_json: Json = False,
    name: Name = DEFAULT_NAME,
    address: Address = None,
) -> None:
    """List the running and queued requests, and the slowest recent ones with where their time went."""
    from rich.console import Console

    with open_admin(name, address) as admin:
        listed = admin.requests(tenant)
    if silent := listed["silent_frontends"]:
        print(f"warning: {silent} of the frontends did not answer, so their requests are missing", file=sys.stderr)
    if as_json:
        print(json.dumps(listed["slowest" if slowest else "requests"], indent=2))
        return
    # A line is never wrapped or cut, so that an id can be copied.
    console = Console(markup=False, highlight=False, emoji=False, width=10_000)
    if not slowest:
        console.print(_active_table(listed["requests"]) if listed["requests"] else "No request is running or queued.")
        console.print()
    if listed["slowest"]:
        console.print("The slowest of the recent requests:", _slowest_table(listed["slowest"]))
    else:
        console.print("No request has ended lately.")


def cancel(
    request_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="Cancel this request. An answer's own id will do.")
    ] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Cancel all this tenant's requests.")] = None,
    name: Name = DEFAULT_NAME,
    address: Address = None,
) -> None:
    """Cancel running or queued requests. Their clients get the error `cancelled`."""
    if bool(request_id) == bool(tenant):
        raise UsageError("give either a request's id or a --tenant; `clusterctl requests` lists both")
    with open_admin(name, address) as admin:
        cancelled = admin.cancel(request_id or "", tenant or "")
    for each in cancelled["ids"]:
        print(f"cancelled {each}")
    if cancelled["silent_frontends"] and (tenant or not cancelled["ids"]):
        raise UsageError(f"{cancelled['silent_frontends']} of the frontends did not answer; try again")
    if request_id and not cancelled["ids"]:
        raise UsageError(f"no request {request_id!r:.80} is running or queued; `clusterctl requests` lists them")
    if not cancelled["ids"]:
        print(f"The tenant {tenant!r:.80} has no running or queued request.")


def _active_table(records: list[Record]) -> "Table":
    table = _table("State", "Workers", "Age")
    for record in records:
        stages = dict.fromkeys(stage["kind"] for stage in record["stages"] if stage["end_s"] is None)
        under_way = ", ".join(kind for kind in stages if kind != "queue")
        state = record["state"] + (f" ({under_way})" if under_way else "")
        table.add_row(*_common(record), state, " -> ".join(record["workers"]) or "-", _time(record["age_s"]))
    return table


def _slowest_table(records: list[Record]) -> "Table":
    table = _table("Ended as", "Took", "Where the time went")
    for record in records:
        parts = ", ".join(map(_stage, record["stages"]))
        table.add_row(*_common(record), record["error"] or record["state"], _time(record["age_s"]), parts)
    return table


def _table(*titles: str) -> "Table":
    from rich.table import Table

    return Table("ID", "Tenant", "Model", "Prompt", "Output", *titles, box=None, pad_edge=False)


def _common(record: Record) -> list[str]:
    tokens = f"{record['prompt_tokens']:,}", f"{record['output_tokens']:,}"
    return [record["id"], record["tenant"] or "-", record["model"], *tokens]


def _stage(stage: Record) -> str:
    place = f" on {stage['worker']}" if stage["worker"] else ""
    return f"{stage['kind']} {_time(stage['end_s'] - stage['start_s'])}{place}"


def _time(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1e3:.0f} ms"
