"""Measure what a gateway's scrapes cost the router's processes, and a stream, on each of the two ports. Linux only.

python -m benchmarks.scrapes [MODEL] [--rounds 10]
"""

import argparse
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import pairwise
from statistics import fmean, median
from urllib.parse import urlsplit

import psutil

from benchmarks.idle import SETTLE_S, process_seconds
from clusterctl import Client, Cluster

EVERY_S = 0.05  # as the endpoint picker does by default
WATCH_S = 10.0
TOKENS = 150


@contextmanager
def scraping(url: str | None) -> Iterator[list[int]]:
    """Scrape on one connection while the block runs, unless `url` is None. Give the sizes of the answers."""
    sizes: list[int] = []
    stopped = threading.Event()

    def scrape() -> None:
        with closing(HTTPConnection(urlsplit(url or "").netloc)) as connection:
            while url and not stopped.wait(EVERY_S - time.monotonic() % EVERY_S):
                connection.request("GET", "/metrics")
                sizes.append(len(connection.getresponse().read()))

    thread = threading.Thread(target=scrape)
    thread.start()
    try:
        yield sizes
    finally:
        stopped.set()
        thread.join()


def watch(processes: list[psutil.Process], url: str | None) -> tuple[float, list[int]]:
    """Return the CPU time that the processes take in WATCH_S, and the sizes of the scrapes in that time."""
    before_s = sum(map(process_seconds, processes))
    with scraping(url) as sizes:
        time.sleep(WATCH_S)
    return sum(map(process_seconds, processes)) - before_s, sizes


def mean_gap_s(client: Client, url: str | None) -> float:
    with scraping(url):
        stream = client.stream("Once upon a time", max_tokens=TOKENS, ignore_eos=True, temperature=0)
        times_s = [time.monotonic() for _ in stream]
    return fmean(later - earlier for earlier, later in pairwise(times_s[1:]))  # The first gap has the hand-off.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--rounds", type=int, default=10, help="how many streams run under each kind of scrape")
    arguments = parser.parse_args()
    with Cluster(
        arguments.model, name="scrapes", speculate="off", grpc_port=0, http_port=0, dashboard_port=0, metrics_port=0
    ) as cluster:
        status, client = cluster.status(), cluster.client()
        processes = [psutil.Process(each["pid"]) for each in (status["router"], *status["frontends"])]
        ports = {"the metrics port": cluster.metrics_url, "the HTTP port": cluster.http_url}
        mean_gap_s(client, None)
        time.sleep(SETTLE_S)
        idle_s, _ = watch(processes, None)
        for name, url in ports.items():
            used_s, sizes = watch(processes, url)
            cost_ms, share = 1e3 * (used_s - idle_s) / len(sizes), (used_s - idle_s) / WATCH_S
            print(f"{name}: {sizes[-1]:,} bytes and {cost_ms:.2f} ms of CPU a scrape, {share:.1%} of a core")
        urls = {"no port": None} | ports
        rounds = [{name: mean_gap_s(client, url) for name, url in urls.items()} for _ in range(arguments.rounds)]
        for name in urls:
            gaps_ms = [1e3 * each[name] for each in rounds]
            print(f"scraping {name}: a gap of {median(gaps_ms):.2f} ms ({min(gaps_ms):.2f} to {max(gaps_ms):.2f})")


if __name__ == "__main__":
    main()
