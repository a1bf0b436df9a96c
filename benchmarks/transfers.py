"""Measure what moving KV costs on each store: a 1,536-token hand-off, and a document that only the store has."""

import argparse
import json
import random
import statistics
import tempfile
import time

from clusterctl import Cluster
from clusterctl.sdk.admin_client import AdminClient

RUNS = 5


def measure(store: str) -> dict[str, float]:
    ports = {"grpc_port": 0, "http_port": 0, "dashboard_port": 0}
    with (
        Cluster(name="transfers", store=[store], disaggregate="always", **ports) as cluster,
        cluster.client() as client,
    ):

        def ask(prompt: list[int]) -> tuple[float, object]:
            time.sleep(0.3)
            start = time.perf_counter()
            arrivals = [(time.perf_counter(), d.route) for d in client.stream(prompt, max_tokens=4, ignore_eos=True)]
            return (arrivals[0][0] - start) * 1e3, arrivals[-1][1]

        documents = [random.choices(range(1000, 30000), k=1536) for _ in range(RUNS + 1)]
        cold = [ask(document) for document in documents][1:]
        with AdminClient(cluster.endpoint) as admin:
            for worker in admin.status()["workers"]:
                admin.drain(worker["id"])  # its replacement has no cache
        time.sleep(2)
        stored = [ask(document) for document in documents][1:]
    assert all(route.cached_tokens == 1535 and not route.recomputed_tokens for _, route in stored)
    return {
        "prefill_ms": statistics.median(route.prefill_ms for _, route in cold),
        "handoff_ms": statistics.median(route.handoff_ms for _, route in cold),
        "cold_first_token_ms": round(statistics.median(ms for ms, _ in cold), 1),
        "stored_first_token_ms": round(statistics.median(ms for ms, _ in stored), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="*", default=["vineyard", "valkey", "file"])
    for store in parser.parse_args().stores:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({store: measure(f"file://{folder}" if store == "file" else store)}), flush=True)


if __name__ == "__main__":
    main()
