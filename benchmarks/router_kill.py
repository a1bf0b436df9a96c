"""Kill the routing process, and then the frontends, under running streams, and measure what their clients see.

python benchmarks/router_kill.py [--streams 32] [--kills 3] [--frontends N]
"""

import argparse
import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from clusterctl import AsyncClient, Cluster, RequestError

PROMPT_TOKENS, OUTPUT_TOKENS, KILL_AFTER_TOKENS = 48, 160, 24
TARGET_PAUSE_S = 3.0


@dataclass
class Stream:
    token_ids: list[int] = field(default_factory=list)
    longest_pause_s: float = 0.0  # of those that end after the kill
    failed: bool = False


async def run_streams(client: AsyncClient, count: int, salt: str, kill: Callable[[], None]) -> list[Stream]:
    """Stream the same `count` requests each time, and call `kill` once all are well under way."""
    streams, killed = [Stream() for _ in range(count)], False

    async def read(seed: int, stream: Stream) -> None:
        nonlocal killed
        prompt, last_at = random.Random(seed).choices(range(1000, 30000), k=PROMPT_TOKENS), 0.0
        options = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": 1.0, "seed": seed}
        try:
            async for delta in client.stream(prompt, cache_salt=salt, **options):
                if killed:
                    stream.longest_pause_s = max(stream.longest_pause_s, time.perf_counter() - last_at)
                stream.token_ids += delta.token_ids
                last_at = time.perf_counter()
                lengths = [len(each.token_ids) for each in streams]
                if not killed and min(lengths) and max(lengths) >= KILL_AFTER_TOKENS:
                    assert max(lengths) < OUTPUT_TOKENS, "a stream ended before all had begun"
                    killed = True
                    kill()
        except RequestError:
            stream.failed = True

    await asyncio.gather(*map(read, range(count), streams))
    return streams


async def measure(cluster: Cluster, count: int, kills: int) -> None:
    async with AsyncClient(cluster.endpoint.grpc) as client:
        undisturbed = await run_streams(client, count, "undisturbed", lambda: None)
        print(f"undisturbed: the longest pause is {max(stream.longest_pause_s for stream in undisturbed):.2f} s")
        for number, victim in enumerate(["the routing process"] * kills + ["every frontend"]):
            status = cluster.status()
            processes = status["frontends"] if victim == "every frontend" else [status["router"]]

            def kill(processes: list[dict] = processes) -> None:
                for process in processes:
                    psutil.Process(process["pid"]).kill()

            streams = await run_streams(client, count, str(number), kill)
            changed = sum(a.token_ids != b.token_ids for a, b in zip(streams, undisturbed, strict=True))
            target = "" if victim == "every frontend" else f" (target: at most {TARGET_PAUSE_S:g} s)"
            print(
                f"{victim} killed under {count} streams: {sum(stream.failed for stream in streams)} failed and "
                f"{changed} changed (target: 0); the longest pause is "
                f"{max(stream.longest_pause_s for stream in streams):.2f} s{target}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--kills", type=int, default=3, help="of the routing process")
    parser.add_argument("--frontends", type=int)
    arguments = parser.parse_args()
    ports = {"grpc_port": 0, "http_port": 0, "dashboard_port": 0}
    with Cluster(name="router-kill", frontends=arguments.frontends, **ports) as cluster:
        asyncio.run(measure(cluster, arguments.streams, arguments.kills))


if __name__ == "__main__":
    main()
