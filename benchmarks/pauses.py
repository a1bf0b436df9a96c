"""Measure how long a stream with 500 tokens of context pauses when its decode worker is killed or drained."""

import json
import random
import statistics
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import psutil

from clusterctl import Cluster
from clusterctl.sdk.admin_client import AdminClient

RUNS = 3


def longest_gap_ms(cluster: Cluster, fault: Callable[[Cluster, dict[str, Any]], None]) -> float:
    while cluster.status()["degraded"]:
        time.sleep(0.5)
    time.sleep(1)
    prompt, arrivals = random.choices(range(1000, 30000), k=480), []

    def strike() -> None:
        while not (busy := [worker for worker in cluster.status()["workers"] if worker["running"]]):
            time.sleep(0.05)  # A worker reports its load only now and then.
        fault(cluster, busy[0])

    striker = threading.Thread(target=strike, daemon=True)
    with cluster.client() as client:
        for delta in client.stream(prompt, max_tokens=1000, temperature=0, ignore_eos=True):
            arrivals.append(time.perf_counter())
            route = delta.route
            if len(arrivals) == 20:
                striker.start()
    striker.join()
    assert route and route.events[0].kind == "migration"
    return max(b - a for a, b in pairwise(arrivals)) * 1e3


def kill(_: Cluster, worker: dict[str, Any]) -> None:
    psutil.Process(worker["pids"][0]).kill()


def drain(cluster: Cluster, worker: dict[str, Any]) -> None:
    with AdminClient(cluster.endpoint) as admin:
        admin.drain(worker["id"])


def main() -> None:
    ports: dict[str, Any] = {"grpc_port": 0, "http_port": 0, "dashboard_port": 0}
    with Cluster(name="pauses", decode=2, disaggregate="always", speculate="off", **ports) as cluster:
        gaps = {fault.__name__: [longest_gap_ms(cluster, fault) for _ in range(RUNS)] for fault in (drain, kill)}
    print(json.dumps({f"{name}_pause_ms": round(statistics.median(runs), 1) for name, runs in gaps.items()}))


if __name__ == "__main__":
    main()
