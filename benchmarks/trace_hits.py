"""Count cache hits on a Mooncake trace, for each routing policy, with and without the store's cache.

From the repository's root: .venv/bin/python -m benchmarks.trace_hits conversation_trace.jsonl

The model is tiny and random, since hits do not depend on it. Each worker's pool holds 32,768 tokens, and the store
holds all of the first 1,000 requests of Mooncake's conversation trace.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import product

from clusterctl import Cluster
from tests.support.checkpoints import tiny_checkpoint

POLICIES = ("cache-aware", "least-loaded", "round-robin")
CLUSTER = {"name": "trace-hits", "prefill": 2, "decode": 2, "num_blocks": 2048, "store_size": "1GiB"}
FREE_PORTS = {"grpc_port": 0, "http_port": 0, "dashboard_port": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace")
    parser.add_argument("--requests", default="1000")
    parser.add_argument("--concurrency", default="4")
    parser.add_argument("--disaggregate", default="auto")
    args = parser.parse_args()
    model = tiny_checkpoint(dtype="bfloat16", max_position_embeddings=16_384)
    load = ["--trace", args.trace, "--requests", args.requests, "--concurrency", args.concurrency]

    print("| Routing | Store cache | Hit tokens | Of the prompts | Of the ceiling | Failed | Recomputed tokens |")
    print("| --- " * 7 + "|", flush=True)
    for store_cache, routing in product((True, False), POLICIES):
        flags = {"routing": routing, "store_cache": store_cache, "disaggregate": args.disaggregate}
        with Cluster(model, **CLUSTER, **FREE_PORTS, **flags) as cluster, tempfile.TemporaryDirectory() as folder:
            bench = [sys.executable, "-m", "clusterctl", "bench", "--name", cluster.name, "--json", "--out", folder]
            run = json.loads(subprocess.check_output([*bench, *load]))["results"][0]["runs"][0]
            recomputed = cluster.status()["counters"]["recomputed_tokens"]
        hits = run["cached_tokens"]
        print(
            f"| {routing} | {'on' if store_cache else 'off'} | {hits:,} | {hits / run['prompt_tokens']:.1%} "
            f"| {hits / max(run['ceiling_tokens'], 1):.1%} | {run['failed']} | {recomputed:,} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
