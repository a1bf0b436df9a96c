"""Measure the time to the first token from a sleeping model, and show that its KV is still in the store.

python -m benchmarks.wake [MODEL]
"""

import sys
import time
from statistics import median

from clusterctl import Cluster

ROUNDS = 6
TARGET_S = 2.0
PROMPT = list(range(1000, 1520))


def main(model: str | None = None) -> None:
    ports = {"grpc_port": 0, "http_port": 0, "dashboard_port": 0}
    with Cluster(model, name="wake", idle_timeout="1s", **ports) as cluster, cluster.client() as client:
        client.generate(PROMPT, max_tokens=1)
        times_s = []
        for _ in range(ROUNDS):
            while cluster.status()["workers"]:
                time.sleep(0.2)
            time.sleep(11)  # A frontend keeps a sleeping model's tokenizer for ten seconds.
            started = time.perf_counter()
            stream = iter(client.stream(PROMPT, max_tokens=4, ignore_eos=True))
            next(delta for delta in stream if delta.token_ids)
            times_s.append(time.perf_counter() - started)
            *_, last = stream
            print(
                f"first token after {times_s[-1]:.2f} s; {last.route.cached_tokens} of {len(PROMPT)} tokens were cached"
            )
        print(f"median {median(times_s):.2f} s, longest {max(times_s):.2f} s; the target is {TARGET_S:g} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
