"""Print the goodput of `never`, `always` and `auto`, and the TTFT of each routing policy. All figures are simulated.

Each worker is timed as if it had this machine to itself. The objectives are a TTFT within five times that of a lone
prompt of 1,560 tokens, and a slowest tenth of gaps within `--itl-steps` decode steps of a lone stream.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import get_args

import msgspec

from benchmarks.goodput.cluster import Layout, simulate
from benchmarks.goodput.costs import Costs, measure
from clusterctl.bench import search
from clusterctl.bench.results import LatencySlos
from clusterctl.bench.workloads import Workload, ceiling_tokens, synthetic, typical
from llm_engine.config import DEFAULT_MODEL
from router.settings import DispatchSettings

FIRST_BRACKET = 1.1


def work_s(costs: Costs, workload: Workload) -> tuple[float, float]:
    """Estimate a mean request's seconds of prefill, and of decode in a batch of 32."""
    mean = typical(requests := synthetic(workload, 256))
    length, cached = mean.prompt_tokens, ceiling_tokens(requests) // len(requests)
    return costs.step_s([(cached, length)]), mean.output_tokens * costs.step_s([(length, length + 1)] * 32) / 32


def lone_latency_s(costs: Costs, workload: Workload) -> float:
    """Estimate the seconds that a mean request takes on an idle worker."""
    mean = typical(synthetic(workload, 256))
    length = mean.prompt_tokens
    return costs.step_s([(0, length)]) + mean.output_tokens * costs.step_s([(length, length + 1)])


def goodput(met_share: Callable[[float], float], guess: float) -> float:
    """Bracket the goodput to within 5%, starting at a guess, and return the lower end."""
    met: dict[float, float] = {}
    rate = guess
    while True:
        met[rate] = met_share(rate)
        found = search.goodput(met)
        if found.missed_rate is None:
            rate *= FIRST_BRACKET ** len(met)
        elif not found.rate and rate > guess / 20:
            rate /= FIRST_BRACKET ** len(met)
        elif found.rate and found.missed_rate > 1.05 * found.rate:
            rate = (found.rate * found.missed_rate) ** 0.5
        else:
            return found.rate


def compare_modes(args: argparse.Namespace, costs: Costs, objectives: LatencySlos) -> None:
    def met_share(layout: Layout, workload: Workload, rate: float) -> float:
        seconds = max(args.seconds, search.RUN_LENGTH * lone_latency_s(costs, workload))
        run = simulate(layout, costs, synthetic(workload, max(2, round(rate * seconds))), rate, objectives)
        return (run.met_share or 0.0) if args.rate or search.sustains(run, rate) else 0.0

    print(
        f"The share that meets both at {args.rate:g} requests/s a worker:" if args.rate else "Goodput, in requests/s:"
    )
    print("| Workers | Workload | Prefill + decode | `never` (token budget) | `always` | `auto` |")
    print("| --- " * 6 + "|")
    for workers, workload in product(args.workers, args.workloads):
        prefill_s, decode_s = work_s(costs, workload)
        prefill = args.prefill or min(max(1, round(workers * prefill_s / (prefill_s + decode_s))), workers - 1)
        layouts = [Layout(DispatchSettings(mode), prefill, workers - prefill) for mode in ("always", "auto")]
        layouts += [Layout(DispatchSettings("never"), 0, workers, budget) for budget in args.token_budgets]
        figures = [0.9 * workers / (prefill_s + decode_s)]  # Each search starts from the result before it.
        for layout in layouts:
            at = partial(met_share, layout, workload)
            figures.append(at(workers * args.rate) if args.rate else goodput(at, figures[-1] or figures[0]))
        _, always, auto, *nevers = figures
        never, budget = max(zip(nevers, args.token_budgets, strict=True))
        split = f"{prefill} + {workers - prefill}"
        print(f"| {workers} | {workload} | {split} | {never:.3g} ({budget}) | {always:.3g} | {auto:.3g} |", flush=True)


def compare_routing(args: argparse.Namespace, costs: Costs, objectives: LatencySlos) -> None:
    print("| Workers | Store cache | Routing | Requests/s | Median TTFT, ms | ÷ round-robin | Cached prompt tokens |")
    print("| --- " * 7 + "|")
    for workers in args.workers:
        rate = 0.25 * workers / sum(work_s(costs, "agent"))  # Round-robin without a store can still keep up with it.
        requests = synthetic("agent", round(rate * args.seconds))
        for store_cache in (True, False):
            medians_ms = []
            for routing in ("round-robin", "least-loaded", "cache-aware"):
                settings = DispatchSettings(routing=routing, store_cache=store_cache)
                run = simulate(
                    Layout(settings, workers // 2, workers - workers // 2), costs, requests, rate, objectives
                )
                assert run.ttft_ms and run.cached_tokens is not None and not run.failed, run.failures
                medians_ms.append(run.ttft_ms.p50)
                print(
                    f"| {workers} | {'on' if store_cache else 'off'} | {routing} | {rate:.3g} | {medians_ms[-1]:.0f} "
                    f"| {medians_ms[-1] / medians_ms[0]:.2f} | {run.cached_tokens / run.prompt_tokens:.0%} |",
                    flush=True,
                )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.goodput", description=__doc__)
    flag = parser.add_argument
    flag("what", choices=["modes", "routing"])
    flag("--workers", type=int, nargs="+", default=[8])
    flag("--workloads", choices=get_args(Workload), nargs="+", default=["chat", "long-document", "agent"])
    flag("--seconds", type=float, default=30, help="Let a run last at least this long (default: %(default)s).")
    flag("--rate", type=float, help="Send this many requests a second for each worker, and do not search.")
    flag("--prefill", type=int, help="Give the prefill pool this many workers, and not its share of the work.")
    flag("--token-budgets", type=int, nargs="+", default=[80, 64, 48], help="Try these for `never`.")
    flag("--itl-steps", type=float, default=10, help="Set the ITL objective (default: %(default)s).")
    flag("--costs", type=Path, metavar="FILE", help="Keep the measured costs here, and use them if they exist.")
    args = parser.parse_args(arguments)
    if args.costs and args.costs.exists():
        costs = msgspec.json.decode(args.costs.read_bytes(), type=Costs)
    else:
        costs = measure(DEFAULT_MODEL)
        if args.costs:
            args.costs.write_bytes(msgspec.json.encode(costs))
    step_ms, prompt_ms = 1e3 * costs.step_s([(192, 193)]), 1e3 * costs.step_s([(0, 1560)])
    objectives = LatencySlos(5 * prompt_ms, itl_ms=args.itl_steps * step_ms)
    print(
        f"Simulated. A decode step takes {step_ms:.1f} ms, and 1,560 prompt tokens {prompt_ms:.0f} ms; "
        f"the fit is within {costs.worst_error:.0%} of each measured step. "
        f"Objectives: TTFT {objectives.ttft_ms:.0f} ms, ITL {objectives.itl_ms:.0f} ms.\n"
    )
    (compare_modes if args.what == "modes" else compare_routing)(args, costs, objectives)


if __name__ == "__main__":
    main()
