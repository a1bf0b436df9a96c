"""`clusterctl status` prints a cluster's state, as tables or as JSON."""

import json
import time
from collections.abc import Iterator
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
    """Show the models, their objectives and pools, the bottleneck, queues, memory, stores, tenants and counters."""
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

    models = status.get("models", [])  # With --address, the cluster may be of an earlier version.
    several = len(models) > 1
    columns = "Store", "State", "Leased", "Cached", "Pinned", "Capacity", "Hit rate", "Host"
    stores = Table(*columns, box=None, pad_edge=False)
    for store in status["stores"]:
        sizes = (f"{store[f'{part}_bytes'] / 2**20:,.0f} MiB" for part in ("leased", "cached", "pinned", "capacity"))
        stores.add_row(store["kind"], store["state"], *sizes, f"{store['hit_rate']:.0%}", store["host"])
    parts = [(worker["id"], worker) for worker in status["workers"]]
    parts += [*((store["kind"], store) for store in status["stores"]), ("router", status["router"])]
    parts += [(model["name"], model) for model in models]
    parts += [(frontend["id"], frontend) for frontend in status["frontends"]]
    counters = {"queued": status["queued"], **status["counters"]}
    failures = status["supervisor"]["task_failures"]
    return Group(
        f"{len(models)} models: {status['state']}" if several else _one_model(status),
        *(f"  {cause}" for cause in status["degraded"]),
        *(f"{kind:<12} {address}" for kind, address in status["endpoints"].items()),
        "",
        *(_sections(models, status["workers"]) if several else [*_work(status), *_workers(status["workers"])]),
        stores,
        "",
        *_tenants(status.get("tenants", [])),
        Columns([f"{name.replace('_', ' ')}: {count:,}" for name, count in counters.items()], padding=(0, 3)),
        *_speculation(status["counters"]),
        *(f"The supervisor's task {task!r} has failed {count:,} times." for task, count in failures.items()),
        *(f"Last error of {name}: {part['last_error']}" for name, part in parts if part["last_error"]),
    )


def _one_model(status: dict[str, Any]) -> str:
    states = [model["state"] for model in status.get("models", []) if model["state"] in ("sleeping", "waking")]
    return f"{status['model']}: {', '.join([status['state'], *states])}"


def _sections(models: list[dict[str, Any]], workers: list[dict[str, Any]]) -> Iterator["RenderableType"]:
    """Yield a section for each model, and for each name that is not served but has workers."""
    by_name = {model["name"]: model for model in models}
    for name in dict.fromkeys([*by_name, *(worker["model"] for worker in workers)]):
        if model := by_name.get(name):
            yield f"{name}: {model['state']}; requests: {model['counters']['requests']:,}, queued: {model['queued']:,}"
            yield from [""] if model["state"] == "sleeping" else _work(model)
        else:
            yield f"{name}: not served"
        yield from _workers([worker for worker in workers if worker["model"] == name])


def _workers(workers: list[dict[str, Any]]) -> list["RenderableType"]:
    from rich.table import Table

    titles = "Worker", "State", "Running", "Waiting", "Blocks held", "Restarts", "Host", "PID"
    table = Table(*titles, box=None, pad_edge=False)
    for worker in workers:
        works_as = worker.get("works_as")
        table.add_row(
            worker["id"],
            worker["state"] + (f", works as {works_as}" if works_as and works_as != worker["role"] else ""),
            str(worker["running"]),
            str(worker["waiting"]),
            f"{worker['blocks_held']:,} / {worker['blocks_total']:,}" if worker["blocks_total"] else "-",
            str(worker["restarts"]),
            worker["host"] or "",
            " ".join(map(str, worker["pids"])),
        )
    return [table, ""] if workers else []


def _work(figures: dict[str, Any]) -> list["RenderableType"]:
    return [*_objectives(figures), *_recent(figures["recent"], figures["bottleneck"]), ""]


def _objectives(status: dict[str, Any]) -> list[str]:
    if not (objectives := status.get("objectives")):  # With --address, the cluster may be of an earlier version.
        return []
    lines = [f"Objectives: {objectives['summary']}"]
    if judged := objectives["met"] + objectives["missed"]:
        recent_share = status["recent"]["met_share"]
        recent = "" if recent_share is None else f", and {_share(recent_share)} in the last 10 s"
        lines.append(f"Met by {_share(objectives['met_share'])} of {judged:,} requests since the start{recent}")
    return lines


def _tenants(tenants: list[dict[str, Any]]) -> list["RenderableType"]:
    from rich.table import Column, Table

    titles = "Tenant", "Requests", "Tokens in", "Tokens out", "Refused", "TTFT p90", "ITL p90", "Met"
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    refusals = []
    for tenant in tenants:
        counts = tenant["requests"], tenant["prompt_tokens"], tenant["generated_tokens"]
        table.add_row(
            tenant["name"],
            *(f"{count:,}" for count in (*counts, sum(tenant["refusals"].values()))),
            _time(tenant["ttft_p90_s"]),
            _time(tenant["itl_p90_s"]),
            _share(tenant["met_share"]),
        )
        if reasons := ", ".join(f"{count:,} {code}" for code, count in sorted(tenant["refusals"].items())):
            refusals.append(f"Refusals of {tenant['name']}: {reasons}")
    return [table, *refusals, ""] if tenants else []


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:,.0f} ms"


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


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
    first, gap = (_time(recent[key]) for key in TIMES)
    return [
        f"Bottleneck: {bottleneck['part'] or 'none'}; {bottleneck['reason']}",
        f"Last 10 s: TTFT (p90) {first}, ITL (mean) {gap}",
        "",
        pools,
    ]
