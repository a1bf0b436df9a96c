"""`clusterctl requests` lists the requests that are under way, and `clusterctl cancel` ends them."""

import json
import sys
from typing import Annotated, Any

import typer

from clusterctl.commands.options import Address, Json, Name, open_admin
from clusterctl.errors import UsageError
from clusterctl.launch.state import DEFAULT_NAME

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
    with open_admin(name, address) as admin:
        listed = admin.requests(tenant)
    if silent := listed["silent_frontends"]:
        print(f"warning: {silent} of the frontends did not answer, so their requests are missing", file=sys.stderr)
    if as_json:
        print(json.dumps(listed["slowest" if slowest else "requests"], indent=2))
        return
    if not slowest:
        print(_summary(listed))
        print(_active_table(listed["requests"]) + "\n" if listed["requests"] else "")
    if listed["slowest"]:
        print("The slowest of the recent requests:", _slowest_table(listed["slowest"]), sep="\n")
    else:
        print("No request has ended lately.")


def cancel(
    request_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="Cancel the call with this id, or this X-Request-Id.")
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
        print(f"The tenant {tenant!r:.80} has no running or queued request; `clusterctl requests` shows who has.")


def _summary(listed: dict[str, Any]) -> str:
    if not (states := [each["state"] for each in listed["requests"]]):
        return "No request is running or queued."
    held_back = listed["held_back_inputs"]
    more = f"; their calls have {held_back:,} more inputs to submit" if held_back else ""
    return f"{states.count('running'):,} running and {states.count('queued'):,} queued{more}:"


def _active_table(records: list[Record]) -> str:
    rows = [
        [*_common(each), _state(each), " -> ".join(each["workers"]) or "-", _time(each["age_s"])] for each in records
    ]
    return _table(["State", "Workers", "Age"], rows)


def _slowest_table(records: list[Record]) -> str:
    rows = [
        [*_common(each), each["error"] or each["state"], _time(each["age_s"]), ", ".join(map(_stage, each["stages"]))]
        for each in records
    ]
    return _table(["Ended as", "Took", "Where the time went"], rows)


def _table(titles: list[str], rows: list[list[str]]) -> str:
    """Return lines that are never wrapped or cut, so that an id can be copied."""
    from rich.console import Console
    from rich.table import Table

    table = Table("ID", "Tenant", "Model", "Prompt", "Output", *titles, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False, width=10_000)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(map(str.rstrip, captured.get().splitlines()))


def _state(record: Record) -> str:
    under_way = [stage["kind"] for stage in record["stages"] if stage["end_s"] is None and stage["kind"] != "queue"]
    return record["state"] + (f" ({', '.join(dict.fromkeys(under_way))})" if under_way else "")


def _common(record: Record) -> list[str]:
    tokens = f"{record['prompt_tokens']:,}", f"{record['output_tokens']:,}"
    return [record["id"], record["tenant"] or "-", record["model"], *tokens]


def _stage(stage: Record) -> str:
    place = f" on {stage['worker']}" if stage["worker"] else ""
    return f"{stage['kind']} {_time(stage['end_s'] - stage['start_s'])}{place}"


def _time(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1e3:.0f} ms"
