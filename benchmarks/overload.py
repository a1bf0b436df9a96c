"""Measure the rate that the cluster completes at ten times its peak load, and how fast it refuses the rest."""

import argparse
import asyncio
import gc
import json
import random
import statistics
import time

import aiohttp

from clusterctl import Cluster

TOKENS_IN, TOKENS_OUT = 128, 32


class Run:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self.http = http
        self.completed_at: list[float] = []
        self.refusals_ms: list[float] = []

    async def ask(self) -> None:
        body = {"prompt": random.choices(range(1000, 30000), k=TOKENS_IN), "max_tokens": TOKENS_OUT, "ignore_eos": True}
        start = time.perf_counter()
        async with self.http.post("/v1/completions", json=body | {"temperature": 0}) as response:
            await response.read()
        if response.status == 429:
            self.refusals_ms.append((time.perf_counter() - start) * 1e3)
        else:
            response.raise_for_status()
            self.completed_at.append(time.perf_counter())

    async def rate(self, load: "asyncio.Future[object]", seconds: float) -> float:
        """Count completions a second in the last two thirds of the time, when the queues have filled."""
        await asyncio.sleep(seconds / 3)
        before = len(self.completed_at)
        await asyncio.sleep(seconds * 2 / 3)
        load.cancel()
        await asyncio.wait([load])
        return (len(self.completed_at) - before) / (seconds * 2 / 3)

    async def closed_loop(self, clients: int) -> None:
        async def client() -> None:
            while True:
                await self.ask()

        await asyncio.gather(*(client() for _ in range(clients)))

    async def open_loop(self, per_s: float) -> None:
        async with asyncio.TaskGroup() as tasks:
            due = time.perf_counter()
            while True:
                due += random.expovariate(per_s)
                await asyncio.sleep(due - time.perf_counter())
                tasks.create_task(self.ask())


async def measure(url: str, seconds: float) -> dict[str, float]:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        calm, flood = Run(http), Run(http)
        peak = await calm.rate(asyncio.ensure_future(calm.closed_loop(128)), seconds)
        flooded = await flood.rate(asyncio.ensure_future(flood.open_loop(10 * peak)), seconds)
    figures = {
        "peak_per_s": peak,
        "flooded_per_s": flooded,
        "refused": len(flood.refusals_ms),
        "refusal_median_ms": statistics.median(flood.refusals_ms),
        "refusal_p99_ms": statistics.quantiles(flood.refusals_ms, n=100)[-1],
        "refusal_longest_ms": max(flood.refusals_ms),
    }
    return {name: round(value, 1) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=54, help="of each of the two loads")
    seconds = parser.parse_args().seconds
    gc.disable()  # the client's own pauses would count as the cluster's
    with Cluster(name="overload", grpc_port=0, http_port=0, dashboard_port=0) as cluster:
        print(json.dumps(asyncio.run(measure(cluster.http_url, seconds))))


if __name__ == "__main__":
    main()
