"""Measure the rate that the cluster completes at ten times its peak load, and how fast it refuses the rest."""

import argparse
import asyncio
import gc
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


async def measure(url: str, seconds: float) -> None:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        calm, flood = Run(http), Run(http)
        peak = await calm.rate(asyncio.ensure_future(calm.closed_loop(128)), seconds)
        flooded = await flood.rate(asyncio.ensure_future(flood.open_loop(10 * peak)), seconds)
    print(f"peak: {peak:.1f} requests a second")
    print(f"at ten times that: {flooded:.1f} a second, {flooded / peak:.0%} of the peak (target: at least 90%)")
    if len(times_ms := flood.refusals_ms) < 2:
        raise SystemExit("too few requests were refused; raise --seconds, so that the queue fills")
    print(
        f"{len(times_ms):,} refused: median {statistics.median(times_ms):.1f} ms, longest {max(times_ms):.1f} ms, "
        f"p99 {statistics.quantiles(times_ms, n=100)[-1]:.1f} ms (target: at most 50 ms)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=54, help="of each of the two loads")
    parser.add_argument("--frontends", type=int)
    arguments = parser.parse_args()
    gc.disable()  # the client's own pauses would count as the cluster's
    with Cluster(name="overload", frontends=arguments.frontends, grpc_port=0, http_port=0, dashboard_port=0) as cluster:
        asyncio.run(measure(cluster.http_url, arguments.seconds))


if __name__ == "__main__":
    main()
