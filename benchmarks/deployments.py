"""Measure what several models cost each other, beside the targets. Linux only.

python -m benchmarks.deployments [sleep] [update] [neighbours]
"""

import argparse
import asyncio
import random
import statistics
import time
from collections import Counter
from itertools import pairwise
from typing import Any

import psutil

from benchmarks.idle import SETTLE_S, process_seconds
from clusterctl import AsyncClient, Cluster, RequestError

MODEL, NEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
OTHERS = {"360m": "HuggingFaceTB/SmolLM2-360M-Instruct", "base": NEXT_MODEL, "granite": "ibm-granite/granite-4.0-350m"}
FLAGS: dict[str, Any] = {"name": "deployments", "grpc_port": 0, "http_port": 0, "dashboard_port": 0, "speculate": "off"}
GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
WATCH_S = 20.0
REST_S = 60.0
ROUNDS = 4


def new_prompt() -> list[int]:
    return random.choices(range(1000, 30000), k=32)


def at_rest(cluster: Cluster) -> tuple[float, float]:
    """Return the cluster's memory (PSS) in MiB, and the share of a core that it takes, in percent.

    The memory leaves out the awake model's workers, whose KV caches have given pages to the other models.
    """
    workers = {pid for worker in cluster.status()["workers"] for pid in worker["pids"]}
    time.sleep(SETTLE_S)
    processes = [each for each in psutil.Process().children(recursive=True) if each.status() != psutil.STATUS_ZOMBIE]
    before = sum(map(process_seconds, processes))
    time.sleep(REST_S)
    percent = (sum(map(process_seconds, processes)) - before) * 100 / REST_S
    return sum(each.memory_full_info().pss for each in processes if each.pid not in workers) / 2**20, percent


def sleep(cluster: Cluster) -> None:
    with cluster.client() as client:
        client.generate("Hello", max_tokens=4)
        alone = at_rest(cluster)
        for name, model in OTHERS.items():
            cluster.add_model(name, model, idle_timeout="2s")
            client.generate("Hello", model=name, max_tokens=4)
    while any(each["state"] != "sleeping" for each in cluster.list_models()[1:]):
        time.sleep(0.5)
    beside = at_rest(cluster)
    for label, (size_mib, percent) in {"alone": alone, f"with {len(OTHERS)} sleeping models": beside}.items():
        print(f"the cluster {label}: {size_mib:,.0f} MiB without its workers, {percent:.2f}% of a core")
    size_mib, percent = ((after - before) / len(OTHERS) for before, after in zip(alone, beside, strict=True))
    print(f"a sleeping model: {size_mib:.1f} MiB and {percent:+.2f}% of a core; target: at most 20 MiB, and no CPU")


async def update(cluster: Cluster) -> None:
    """Keep 32 streams open, each of 32 to 128 tokens, from before an update until the old workers have gone."""
    outcomes: Counter[str] = Counter()
    gaps: list[tuple[float, float]] = []  # when each ended, and its length
    running = True

    async def keep_streaming(client: AsyncClient) -> None:
        while running:
            arrivals, fingerprint = [], ""
            try:
                async for delta in client.stream(new_prompt(), max_tokens=random.randint(32, 128), **GREEDY):
                    arrivals.append(time.monotonic())
                    fingerprint = fingerprint or delta.system_fingerprint
                outcomes[f"ended on {fingerprint}"] += 1
            except RequestError:
                outcomes["failed"] += 1
            gaps.extend((end, end - start) for start, end in pairwise(arrivals))

    async with AsyncClient(cluster.grpc_address) as client, asyncio.TaskGroup() as tasks:
        for _ in range(32):
            tasks.create_task(keep_streaming(client))
        await asyncio.sleep(WATCH_S)
        began = time.monotonic()
        await asyncio.to_thread(cluster.update_model, "chat", NEXT_MODEL)
        switched = time.monotonic()
        while any(each["state"] == "draining" for each in (await asyncio.to_thread(cluster.status))["workers"]):
            await asyncio.sleep(0.5)
        drained, running = time.monotonic(), False
    before = max(gap_s for end, gap_s in gaps if end < began)
    during = max(gap_s for end, gap_s in gaps if end >= began)
    print(f"the update took {switched - began:.1f} s, and the old workers went {drained - switched:.1f} s later")
    print(f"streams: {dict(outcomes)}; {outcomes['failed']} failed; target: none")
    print(f"the longest gap: {during:.2f} s, and {before:.2f} s before the update; target: at most 1 s")


async def tokens_per_second(cluster: Cluster, streams: int) -> float:
    async with AsyncClient(cluster.grpc_address) as client:
        began, count = time.monotonic(), 256 if streams == 1 else 64
        await asyncio.gather(*(client.generate(new_prompt(), max_tokens=count, **GREEDY) for _ in range(streams)))
        return streams * count / (time.monotonic() - began)


def neighbours(cluster: Cluster) -> None:
    """Alternate between the model alone, and beside three that have workers but no requests."""
    rates: dict[tuple[int, bool], list[float]] = {}
    for has_neighbours in [False, True] * ROUNDS:
        for name, model in OTHERS.items() if has_neighbours else ():
            cluster.add_model(name, model)
        time.sleep(3)
        for streams in (1, 16) * 3:
            rates.setdefault((streams, has_neighbours), []).append(asyncio.run(tokens_per_second(cluster, streams)))
        assert all(each["state"] == "serving" for each in cluster.list_models())
        for name in OTHERS if has_neighbours else ():
            cluster.remove_model(name)
    for streams in (1, 16):
        alone, beside = (statistics.median(rates[streams, each]) for each in (False, True))
        figures = f"{alone:.1f} tokens/s alone, {beside:.1f} beside three idle models ({beside / alone - 1:+.1%})"
        print(f"{streams} at a time: {figures}; target: within 5%")


def main() -> None:
    parts = {"sleep": sleep, "update": lambda cluster: asyncio.run(update(cluster)), "neighbours": neighbours}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    for name in parser.parse_args().parts:
        with Cluster(f"chat={MODEL}", **FLAGS) as cluster:
            parts[name](cluster)


if __name__ == "__main__":
    main()
