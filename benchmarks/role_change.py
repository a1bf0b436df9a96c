"""Measure how long an idle worker takes to change role, beside how long a new worker takes to start.

python -m benchmarks.role_change [MODEL]
"""

import sys
import time
from statistics import median

from clusterctl import Cluster

CHANGES = 10


def main(model: str | None = None) -> None:
    with Cluster(model, name="role-change", grpc_port=0, http_port=0, dashboard_port=0) as cluster:

        def timed(prefill: int, decode: int) -> float:
            started = time.perf_counter()
            cluster.scale(prefill=prefill, decode=decode)
            return time.perf_counter() - started

        print(f"new worker: {timed(1, 2):.2f} s")
        changes = [timed(*sizes) for _ in range(CHANGES // 2) for sizes in ((2, 1), (1, 2))]
        print(f"role change: median {median(changes) * 1e3:.1f} ms, longest {max(changes) * 1e3:.1f} ms of {CHANGES}")
        print(f"idle worker removed: {timed(1, 1):.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
