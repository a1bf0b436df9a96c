"""`clusterctl status` prints a cluster's state, as tables or as JSON."""

import json
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clusterctl.commands.options import Address, Name, open_admin
from clusterctl.launch.state import DEFAULT_NAME
from llm_engine.spec.errors import RequestError

if TYPE_CHECKING:
    from rich.console import RenderableType

WATCH_EVERY_S = 1.0
TIMES = ("first_token_p90_s", "token_gap_mean_s")


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; with --watch, one object a line.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show it anew every second, until Ctrl-C.")] = False,
    name: Name = DEFAULT_NAME,
    address: Address = None,
) -> None:
    """Show the pools, the bottleneck, queues, memory, stores and counters."""
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False)
    with open_admin(name, address) as admin:
        first = admin.status()
        if as_json:
            print(json.dumps(first, indent=None if watch else 2), flush=True)
        else:
            console.print(render(first))
        while watch:
            time.sleep(WATCH_EVERY_S)
            try:
                latest = admin.status()
            except RequestError as error:  # a frontend may be on its way back
                typer.echo(error.message, err=True)
                continue
            if as_json:
                print(json.dumps(latest), flush=True)
            else:
                with console:
                    console.clear()
                    console.print(render(latest))


def render(status: dict[str, Any]) -> "RenderableType":
    """Lay out the admin API's status for a terminal."""
    from rich.columns import Columns
    from rich.console import Group
    from rich.table import Table

    workers = Table(
        "Worker", "State", "Running", "Waiting", "Blocks held", "Restarts", "Host", "PID", box=None, pad_edge=False
    )
    for worker in status["workers"]:
        workers.add_row(
            worker["id"],
            worker["state"],
            str(worker["running"]),
            str(worker["waiting"]),
            f"{worker['blocks_held']:,} / {worker['blocks_total']:,}",
            str(worker["restarts"]),
            worker["host"] or "",
            " ".join(map(str, worker["pids"])),
        )
    columns = "Store", "State", "Leased", "Cached", "Pinned", "Capacity", "Hit rate", "Host"
    stores = Table(*columns, box=None, pad_edge=False)
    for store in status["stores"]:
        sizes = (f"{store[f'{part}_bytes'] / 2**20:,.0f} MiB" for part in ("leased", "cached", "pinned", "capacity"))
        stores.add_row(store["kind"], store["state"], *sizes, f"{store['hit_rate']:.0%}", store["host"])
    parts = [(worker["id"], worker) for worker in status["workers"]]
    parts += [*((store["kind"], store) for store in status["stores"]), ("router", status["router"])]
    parts += [(frontend["id"], frontend) for frontend in status["frontends"]]
    counters = {"queued": status["queued"], **status["counters"]}
    failures = status["supervisor"]["task_failures"]
    return Group(
        f"{status['model']}: {status['state']}",
        *(f"  {cause}" for cause in status["degraded"]),
        *(f"{kind:<12} {address}" for kind, address in status["endpoints"].items()),
        "",
        *_recent(status["recent"], status["bottleneck"]),
        "",
        workers,
        "",
        stores,
        "",
        Columns([f"{name.replace('_', ' ')}: {count:,}" for name, count in counters.items()], padding=(0, 3)),
        *_speculation(status["counters"]),
        *(f"The supervisor's task {task!r} has failed {count:,} times." for task, count in failures.items()),
        *(f"Last error of {name}: {part['last_error']}" for name, part in parts if part["last_error"]),
    )


def _speculation(counters: dict[str, int]) -> list[str]:
    if not (drafted := counters["drafted_tokens"]):
        return []
    return [f"Speculation: {counters['accepted_tokens'] / drafted:.0%} of drafted tokens were accepted"]


def _recent(recent: dict[str, Any], bottleneck: dict[str, Any]) -> list["RenderableType"]:
    from rich.table import Table

    pools = Table("Pool", "Workers", "Busy", "Load", "Full", "Backlog", box=None, pad_edge=False)
    for role in ("prefill", "decode"):
        pool = recent[role]
        shares = (f"{pool[share]:.0%}" for share in ("busy", "load", "full"))
        pools.add_row(role, str(pool["workers"]), *shares, f"{pool['backlog_s']:.1f} s")
    first, gap = (f"{s * 1e3:,.0f} ms" if (s := recent[key]) is not None else "-" for key in TIMES)
    return [
        f"Bottleneck: {bottleneck['part'] or 'none'}; {bottleneck['reason']}",
        f"Last 10 s: TTFT (p90) {first}, ITL (mean) {gap}",
        "",
        pools,
    ]
