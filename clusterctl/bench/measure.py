"""Put one server under load, for a single run or for as many as the search for goodput needs."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import perf_counter

from rich.progress import Progress

from clusterctl.bench.client import ClientOptions, LoadClient, Server, TimedReply, connect, printable
from clusterctl.bench.results import LatencySlos, OfferedLoad, Result, Run
from clusterctl.bench.search import GOOD_SHARE, MIN_REQUESTS, Estimate, find_goodput
from clusterctl.bench.statistics import meets, record_of, summarize
from clusterctl.bench.workloads import BenchRequest, Part, schedule, typical
from clusterctl.errors import UsageError

_WARM_UP = BenchRequest((Part("warm-up", 16),), output_tokens=4, arrival=0)
_WARM_UP_REQUESTS = 4  # at once, so that several workers get one


@dataclass(frozen=True)
class BenchPlan:
    """What to send, at which load, and against which objectives."""

    requests: Sequence[BenchRequest]
    make_requests: (
        Callable[[int], Sequence[BenchRequest]] | None
    )  # gives a search runs of any size; None if that is set
    load: OfferedLoad | None  # None: search if there are objectives, else the rate of `own_rate`
    objectives: LatencySlos | None
    seed: int
    client: ClientOptions
    estimate: Estimate | None = None  # With one, a search starts near it, and a run ends once it cannot pass.


async def measure(name: str, server: Server, plan: BenchPlan, progress: Progress) -> Result:
    """Warm the server up and carry out the plan. Raise UsageError if it fails before the first run."""
    runs: list[Run] = []
    salt = f"{plan.seed}/{name}"
    async with connect(server, plan.client) as client:
        await asyncio.gather(*(_must_serve(client, _WARM_UP, f"{salt}/{n}") for n in range(_WARM_UP_REQUESTS)))

        async def run_at(load: OfferedLoad, requests: Sequence[BenchRequest]) -> Run:
            # New text for each run, or it would hit what the one before left in the cache.
            runs.append(await _run(client, requests, load, plan, f"{salt}/run {len(runs)}", progress))
            return runs[-1]

        async def try_rate(rate: float, count: int) -> Run:
            return await run_at(OfferedLoad(rate), plan.make_requests(count) if plan.make_requests else plan.requests)

        goodput = None
        if plan.load or not plan.objectives:
            await run_at(plan.load or OfferedLoad(await own_rate(client, plan.requests, salt)), plan.requests)
        else:
            goodput = await find_goodput(try_rate, await own_rate(client, plan.requests, salt), plan.estimate)
        return Result(name, printable(client.model), runs, goodput, cluster=server.cluster)


async def own_rate(client: LoadClient, requests: Sequence[BenchRequest], salt: str) -> float:
    """Return the rate at which the server would finish typical requests if it took them one at a time."""
    reply = await _must_serve(client, typical(requests), salt)
    return 1 / (reply.ended_s - reply.sent_s)


async def _must_serve(client: LoadClient, request: BenchRequest, salt: str) -> TimedReply:
    reply = await client.send(request, salt)
    if reply.error is not None:
        raise UsageError(
            f"a trial request failed ({reply.error}); check --url, --model, the lengths and --prompt-form, "
            "and for a server without vLLM's extensions add --no-ignore-eos"
        )
    return reply


async def _run(
    client: LoadClient,
    requests: Sequence[BenchRequest],
    load: OfferedLoad,
    plan: BenchPlan,
    salt: str,
    progress: Progress,
) -> Run:
    bar = progress.add_task(str(load), total=len(requests), failed=0)
    failed = missed = 0

    def is_hopeless(sent: int) -> bool:
        may_end = plan.estimate is not None and plan.load is None and sent >= MIN_REQUESTS
        return may_end and (len(requests) - missed) / len(requests) < GOOD_SHARE

    def count(reply: TimedReply) -> None:
        nonlocal failed, missed
        failed += reply.error is not None
        missed += plan.objectives is not None and not meets(record_of(reply, 0.0), plan.objectives)
        progress.update(bar, advance=1, failed=failed)

    try:
        replies = await send_all(client, requests, load, salt, count, is_hopeless)
    finally:
        progress.remove_task(bar)
    run = summarize(load, requests[: len(replies)], replies, plan.objectives)
    met = "" if run.met_share is None else f", {run.met_share:.0%} met the objectives"
    progress.console.print(f"{load}: {run.requests} requests in {run.duration_s:.1f} s, {run.failed} failed{met}")
    return run


async def send_all(
    client: LoadClient,
    requests: Sequence[BenchRequest],
    load: OfferedLoad,
    salt: str,
    on_reply: Callable[[TimedReply], None],
    is_over: Callable[[int], bool] = lambda _: False,
) -> list[TimedReply]:
    """Start the requests in order, each at its time or when the concurrency allows, until `is_over(sent)`."""
    slots = asyncio.Semaphore(load.concurrency or len(requests))
    offsets_s = schedule(requests, load.rate) if load.rate else [0.0] * len(requests)

    async def send(request: BenchRequest, due_s: float) -> TimedReply:
        reply = await client.send(request, salt)
        slots.release()
        on_reply(reply)
        return replace(reply, late_s=max(0.0, reply.sent_s - due_s)) if load.rate else reply

    start_s = perf_counter()
    tasks: list[asyncio.Task[TimedReply]] = []
    async with asyncio.TaskGroup() as group:
        for request, offset_s in zip(requests, offsets_s, strict=True):
            await asyncio.sleep(start_s + offset_s - perf_counter())
            if is_over(len(tasks)):
                break
            await slots.acquire()
            tasks.append(group.create_task(send(request, start_s + offset_s)))
    return [task.result() for task in tasks]
