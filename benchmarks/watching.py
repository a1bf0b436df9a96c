"""Measure what the console and tracing cost, on the yardstick's `batch` workload.

    python -m benchmarks.watching [--rounds N] [--model ID] [--cases NAME,...]

Three default clusters run side by side, and take turns: one without tracing, one that sends to a receiver in this
process, and one whose collector never answers. The browser, headless Chromium, runs on the same cores.
"""

import argparse
import asyncio
import itertools
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from benchmarks.yardstick import Figures, servers
from benchmarks.yardstick.model import DEFAULT_MODEL, Model
from benchmarks.yardstick.workloads import batch, measure
from tests.support.browser import running_browser
from tests.support.otlp import otlp_receiver

BASELINE = "plain"
SETTLE_S = 3.0
Watcher = Callable[[str], AbstractContextManager[None]]


def nobody(_url: str) -> AbstractContextManager[None]:
    return nullcontext()


@contextmanager
def open_console(url: str) -> Iterator[None]:
    with running_browser() as browser:
        browser.get(url)
        browser.wait_for("#connection", "Live")
        yield
        if not browser.texts("#timeline .bar") or browser.texts("#connection") != ["Live"]:
            raise RuntimeError("the console did not follow the workload")


CASES: dict[str, tuple[str, Watcher]] = {  # Each has its cluster, and who watches that.
    BASELINE: ("plain", nobody),
    "tracing": ("traced", nobody),
    "dead-collector": ("unheard", nobody),
    "console-and-tracing": ("traced", open_console),
}


def tokens_per_s(url: str, watcher: Watcher, seed: int) -> float:
    figures: Figures = {}
    with watcher(url):
        time.sleep(SETTLE_S)  # A browser is busy for a moment after its start.
        asyncio.run(measure(url, [batch], seed, figures.update))
    return figures["batch.output_tokens_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.watching", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--cases", default=",".join(CASES), help="Run some of %(default)s.")
    args = parser.parse_args()
    cases = {name: CASES[name] for name in (BASELINE, *args.cases.split(","))}
    server, seeds = servers.clusterctl(Model.fetch(args.model).folder), itertools.count()
    rates: dict[str, list[float]] = {name: [] for name in cases}
    with ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        receiver = stack.enter_context(otlp_receiver())
        mute = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        collectors = {"plain": "", "traced": receiver.http_url, "unheard": f"http://127.0.0.1:{mute.getsockname()[1]}"}
        urls = {}
        for name in dict.fromkeys(cluster for cluster, _ in cases.values()):
            env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collectors[name]}
            urls[name] = stack.enter_context(replace(server, env=env).serving(logs / name))
            tokens_per_s(urls[name], nobody, next(seeds))  # The first run also pays for the KV cache's pages.
        for number in range(args.rounds):
            for name in list(cases)[:: -1 if number % 2 else 1]:
                cluster, watcher = cases[name]
                rates[name].append(tokens_per_s(urls[cluster], watcher, next(seeds)))
            print(f"Round {number + 1}: " + ", ".join(f"{name} {each[-1]:,.0f}" for name, each in rates.items()))
    print(f"The receiver got {len(receiver.spans):,} spans.")
    for name, each in rates.items():
        changes = sorted(rate / plain - 1 for rate, plain in zip(each, rates[BASELINE], strict=True))
        spread = f"{statistics.median(changes):+.1%} against plain ({changes[0]:+.1%} to {changes[-1]:+.1%})"
        print(f"{name}: {statistics.median(each):,.0f} tokens/s" + ("" if name == BASELINE else f", {spread}"))


if __name__ == "__main__":
    main()
