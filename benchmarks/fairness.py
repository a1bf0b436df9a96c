"""Measure how tenants share a cluster: a light one beside a flood, and two floods with weights 1 and 3.

    python -m benchmarks.fairness               # a real default cluster, in about ten minutes
    python -m benchmarks.fairness --simulated   # 2 workers that share two cores, and 8 that do not

Throughput is in weighted tokens, as fair share counts them, at the times when they reach the client.
"""

import argparse
import asyncio
import gc
import random
import statistics
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import aiohttp
import msgspec

from benchmarks.goodput.cluster import Layout, SimulatedCluster, run_simulated
from benchmarks.goodput.costs import ZEN_5, ZEN_5_SHARED
from clusterctl import Cluster
from clusterctl.bench.workloads import BenchRequest, Workload, synthetic
from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from router.dispatch.tenants.shares import OUTPUT_WEIGHT
from router.settings import DispatchSettings, TenantSettings

WEIGHTS = {"light": 1, "flood": 1, "heavy": 3}
WORKLOADS: tuple[Workload, ...] = ("chat", "mixed")
CLIENTS_PER_WORKER = 64
MIX_REQUESTS = 1000

Stream = Callable[[str, list[int], int], AsyncIterator[int]]
"""It takes a tenant, a prompt and an output length, and yields how many tokens have come. A refusal yields nothing."""


@dataclass
class Tenant:
    """One tenant's client, and what it has received."""

    name: str
    stream: Stream
    mix: list[BenchRequest]
    work: int = 0  # weighted tokens
    ttfts_s: list[float] = field(default_factory=list)
    unanswered: int = 0

    def __post_init__(self) -> None:
        self._numbers, self._salt = count(), random.getrandbits(64)

    async def ask(self) -> None:
        clock, number = asyncio.get_running_loop().time, next(self._numbers)
        request, sent_s, has_begun = self.mix[number % len(self.mix)], clock(), False
        prompt = list(request.symbols(f"{self._salt} {number}"))
        self.unanswered += 1
        async for tokens in self.stream(self.name, prompt, request.output_tokens):
            if not has_begun:
                has_begun = True
                self.unanswered -= 1
                self.ttfts_s.append(clock() - sent_s)
                self.work += len(prompt)
            self.work += OUTPUT_WEIGHT * tokens

    async def closed_loop(self) -> None:
        while True:
            await self.ask()

    async def open_loop(self, per_s: float, seconds: float = float("inf")) -> None:
        """Send at Poisson arrivals, which are the same in every run, and return when each has its first token."""
        clock, arrivals = asyncio.get_running_loop().time, random.Random(self.name)
        due_s, end_s = clock(), clock() + seconds
        async with running() as start:
            while (due_s := due_s + arrivals.expovariate(per_s)) < end_s:
                await asyncio.sleep(due_s - clock())
                start(self.ask())
            await asyncio.sleep(end_s - clock())
            while self.unanswered and clock() < end_s + seconds / 4:
                await asyncio.sleep(0.1)

    def p90_ttft_s(self) -> float:
        """A request that was refused, or got no first token, counts as slower than any other."""
        times_s = sorted(self.ttfts_s) + [float("inf")] * self.unanswered
        return times_s[round(0.9 * (len(times_s) - 1))]


@asynccontextmanager
async def running() -> AsyncIterator[Callable[..., object]]:
    """Give a function that starts tasks, which are cancelled at the end of the block."""

    class BlockEndedError(Exception):
        pass

    try:
        async with asyncio.TaskGroup() as group:
            yield group.create_task
            raise BlockEndedError
    except* BlockEndedError:
        pass


async def throughputs(during: Awaitable[object], *tenants: Tenant) -> list[float]:
    """Return each tenant's weighted tokens a second while something is awaited."""
    clock = asyncio.get_running_loop().time
    start_s, before = clock(), [tenant.work for tenant in tenants]
    await during
    return [(tenant.work - work) / (clock() - start_s) for tenant, work in zip(tenants, before, strict=True)]


async def measure(stream: Stream, workload: Workload, workers: int, seconds: float) -> None:
    """Run one workload's four loads, each for `seconds` after any time that it needs to settle, and print them."""
    mix = synthetic(workload, MIX_REQUESTS)
    request_work = statistics.fmean(each.prompt_tokens + OUTPUT_WEIGHT * each.output_tokens for each in mix)
    peak, flood, heavy, alone, beside = (
        Tenant(name, stream, mix) for name in ("flood", "flood", "heavy", "light", "light")
    )
    async with running() as start:
        for _ in range(CLIENTS_PER_WORKER * workers):
            start(peak.closed_loop())
        await asyncio.sleep(seconds / 4)
        (capacity,) = await throughputs(asyncio.sleep(seconds / 2), peak)
    per_s = capacity / request_work
    await asyncio.sleep(1)
    await alone.open_loop(per_s / 10, seconds)
    async with running() as start:
        start(flood.open_loop(10 * per_s))
        await asyncio.sleep(seconds / 3)
        total = sum(await throughputs(beside.open_loop(per_s / 10, seconds), beside, flood))
    await asyncio.sleep(1)
    async with running() as start:
        start(flood.open_loop(5 * per_s))
        start(heavy.open_loop(5 * per_s))
        await asyncio.sleep(seconds / 2)
        one, three = await throughputs(asyncio.sleep(seconds), flood, heavy)
    await asyncio.sleep(1)
    alone_s, beside_s = alone.p90_ttft_s(), beside.p90_ttft_s()
    print(f"{workload}: capacity {per_s:.1f} requests a second")
    print(
        f"  p90 TTFT of {len(beside.ttfts_s)} requests: {alone_s * 1e3:.0f} ms alone, {beside_s * 1e3:.0f} ms beside "
        f"the flood, {beside_s / alone_s:.2f} x (target: at most 2)"
    )
    print(f"  total throughput then: {total / capacity:.0%} of capacity (target: at least 90%)")
    print(f"  weights 1 and 3: shares 1 to {three / one:.2f} (target: 2.7 to 3.3)", flush=True)


def simulate(workload: Workload, settings: DispatchSettings, workers: int, seconds: float) -> None:
    numbers = count()

    async def scenario(cluster: SimulatedCluster) -> None:
        async def stream(tenant: str, prompt: list[int], output_tokens: int) -> AsyncIterator[int]:
            request = EngineRequest(str(next(numbers)), prompt, Sampling(output_tokens), tenant=tenant)
            with suppress(RequestError), cluster.frontend.submit(request) as generation:
                async for _ in generation:
                    yield 1

        await measure(stream, workload, workers, seconds)

    tenants = {name: TenantSettings(weight) for name, weight in WEIGHTS.items()}
    layout = Layout(settings, workers // 2, workers // 2, tenants=tenants)
    run_simulated(layout, ZEN_5_SHARED if workers == 2 else ZEN_5, scenario)


class _Choice(msgspec.Struct):
    token_ids: list[int] | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] = []


async def measure_over_http(url: str, workload: Workload, seconds: float) -> None:
    decode = msgspec.json.Decoder(_Event).decode

    async def stream(tenant: str, prompt: list[int], output_tokens: int) -> AsyncIterator[int]:
        body = {"prompt": [100 + each for each in prompt], "max_tokens": output_tokens, "temperature": 0}
        body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
        headers = {"authorization": f"Bearer {tenant}-key", "content-type": "application/json"}
        async with http.post("/v1/completions", data=msgspec.json.encode(body), headers=headers) as response:
            if response.status in (429, 503):
                await response.read()
                return
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield sum(len(choice.token_ids or ()) for choice in decode(line[6:]).choices)

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        await measure(stream, workload, 2, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 8], help="of the simulated clusters")
    parser.add_argument("--disaggregate", choices=["auto", "always", "never"], default="auto")
    parser.add_argument("--seconds", type=float, help="of each load; 60, or 200 / workers if simulated")
    arguments = parser.parse_args()
    if arguments.simulated:
        random.seed(0)
        settings = DispatchSettings(arguments.disaggregate)
        for workers in arguments.workers:
            print(f"{workers} simulated workers")
            for workload in arguments.workloads:
                simulate(workload, settings, workers, arguments.seconds or 200 / workers)
        return
    gc.disable()  # the client's own pauses would count as the cluster's
    with tempfile.TemporaryDirectory() as folder:
        keys = Path(folder, "keys")
        keys.write_text("".join(f"{name}: {name}-key\n" for name in WEIGHTS))
        flags = {"api_key_file": keys, "tenants": {name: {"weight": weight} for name, weight in WEIGHTS.items()}}
        flags |= {"disaggregate": arguments.disaggregate, "speculate": "off"}
        with Cluster(name="fairness", grpc_port=0, http_port=0, dashboard_port=0, **flags) as cluster:
            for workload in arguments.workloads:
                asyncio.run(measure_over_http(cluster.http_url, workload, arguments.seconds or 60))


if __name__ == "__main__":
    main()
