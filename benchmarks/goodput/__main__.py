"""Measure goodput. Every command but `real` simulates, with each worker timed as if it had this machine to itself."""

import argparse
import gc
from collections.abc import Callable
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import TypeVar

import msgspec

from benchmarks.goodput.cluster import Layout, simulate
from benchmarks.goodput.costs import Costs, SharedCosts, measure, measure_shared
from benchmarks.goodput.grid import CELLS, MODES, TTFT_PROMPTS, Cell, Grid, slos_of
from benchmarks.goodput.ladder import rate_of, rung_of
from benchmarks.goodput.picture import draw
from benchmarks.goodput.real import KINDS, Case, Comparison, Servers, Simulator
from benchmarks.goodput.tables import print_head, print_row
from benchmarks.goodput.trials import Trials, commonest
from benchmarks.yardstick.model import Model
from benchmarks.yardstick.peers import add_peers_flag
from clusterctl.bench.predict import Work
from clusterctl.bench.results import LatencySlos
from clusterctl.bench.workloads import synthetic
from llm_engine.config import DEFAULT_MODEL
from llm_engine.parallel.cores import usable_cores
from router.settings import DispatchSettings

T = TypeVar("T")
CELL_COLUMNS = ["Workers", "Workload", "ITL, steps", "TTFT, prompts"]
TARGET_RATIO, WINNING_RATIO = 0.95, 1.2
REAL_OBJECTIVES = [(5, 8), (15, 4)]  # the ITL in lone steps, and the TTFT in lone prompts


def measured_once(folder: Path | None, kind: type[T], measure_costs: Callable[[str], T]) -> T:
    """Return the costs that the folder's runs belong to. Measure them if it has none yet."""
    if folder is None:
        return measure_costs(DEFAULT_MODEL)
    file = folder / ("costs.json" if kind is Costs else "shared-costs.json")
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        file.write_bytes(msgspec.json.encode(measure_costs(DEFAULT_MODEL)))
    return msgspec.json.decode(file.read_bytes(), type=kind)


def load_costs(folder: Path | None) -> Costs:
    costs = measured_once(folder, Costs, measure)
    lone = slos_of(costs, 1, 1)
    print(
        f"Simulated. A decode step takes {lone.itl_ms:.1f} ms, and 1,560 prompt tokens {lone.ttft_ms:.0f} ms; "
        f"the fit is within {costs.worst_error:.0%} of each measured step.\n"
    )
    return costs


def chosen_cells(args: argparse.Namespace) -> list[Cell]:
    filters = args.workers, args.workloads, args.itl_steps, args.ttft_prompts
    return [cell for cell in CELLS if all(value in allowed for value, allowed in zip(cell, filters, strict=True))]


def compare_modes(args: argparse.Namespace) -> None:
    """Print the goodput of `never` at its best token budget, of `always` at its best split, and of `auto`."""
    grid, ratios = Grid(load_costs(args.results), args.results), []
    print_head(*CELL_COLUMNS, "`never` (token budget)", "`always` (prefill workers)", "`auto`", "`auto` ÷ the best")
    for cell in chosen_cells(args):
        never, always, auto = (grid.search(cell, m) if m in args.modes else grid.known(cell, m) for m in MODES)
        best = max(never.rate, always.rate)
        compared = best and (auto.rate or "auto" in args.modes)
        if compared:
            ratios.append(auto.rate / best)
        baselines = (f"{each.rate:.3g} ({each.setting})" if each.rate else "0" for each in (never, always))
        print_row(*cell, *baselines, f"{auto.rate:.3g}", f"{ratios[-1]:.2f}" if compared else "")
    if ratios:
        print(
            f"\nIn requests/s. `auto` has at least {TARGET_RATIO} of the best in "
            f"{sum(ratio >= TARGET_RATIO for ratio in ratios)} of {len(ratios)} cells (target: all), and at least "
            f"{WINNING_RATIO} in {sum(ratio >= WINNING_RATIO for ratio in ratios)} (target: some)."
        )


def probe_auto(args: argparse.Namespace) -> None:
    """Run `auto` once in each cell, at a multiple of the best goodput that `modes` has found, and say what missed."""
    grid = Grid(load_costs(args.results), args.results)
    print_head(*CELL_COLUMNS, "Rate", "Passes", "Met", "Missed TTFT", "Missed ITL", "Failed", "Sustained", "Routes")
    for cell in chosen_cells(args):
        if best := max(grid.known(cell, mode).rate for mode in ("never", "always")):
            rate = rate_of(rung_of(args.times * best))
            outcome, reasons = grid.run(cell, "auto", cell.workers // 2, rate)
            misses, passes = outcome.misses[cell.objectives], "yes" if outcome.passes(cell.objectives) else "NO"
            met = f"{outcome.met_share(cell.objectives):.1%} of {outcome.requests}"
            counts = misses.ttft, misses.itl, outcome.failed
            print_row(*cell, f"{rate:.3g}", passes, met, *counts, f"{outcome.sustained_share:.0%}", commonest(reasons))


def draw_grid(args: argparse.Namespace) -> None:
    """Draw goodput against the ITL objective, from the runs of `modes`. Runs that are missing are made."""
    grid = Grid(load_costs(args.results), args.results)
    args.output.write_text(draw(lambda cell, mode: grid.search(cell, mode).rate, args.workers, args.ttft_prompts))


def compare_real(args: argparse.Namespace) -> None:
    """Measure real servers on this machine's two cores, with objectives that follow from its costs just now."""
    if usable_cores() != 2:
        raise SystemExit("this comparison is for two cores; choose two with `taskset`")
    costs = measured_once(args.results, SharedCosts, measure_shared)
    for cores, each in (("both cores", costs.alone), ("one core", costs.beside)):
        lone = slos_of(each, 1, 1)
        print(f"With {cores}, a decode step takes {lone.itl_ms:.1f} ms, and 1,560 prompt tokens {lone.ttft_ms:.0f} ms.")
    cases = [Case.of(costs, *pair, args.requests) for pair in args.objectives or REAL_OBJECTIVES]
    simulator = Simulator(costs, Trials(args.results / "simulated.jsonl"))
    ours = [kind for kind in args.servers if kind != "vllm"]
    for case, kind in product(cases, ours):
        setting, rung = simulator.best(case, kind)
        rate = 0 if rung is None else rate_of(rung)
        print(f"{case.name}; {setting}: {rate:.3g} requests/s, simulated on {len(case.requests)} requests.", flush=True)
    if args.simulate_only:
        return
    with closing(Servers(Model.fetch(DEFAULT_MODEL), args.peers, args.results)) as servers:
        comparison = Comparison(Trials(args.results / "real.jsonl"), simulator, servers.run)
        finals = []
        for case in cases:
            comparison.search_ours(case, ours)
            finals.append(comparison.play_off(case))
        for step_tokens in args.vllm_steps if "vllm" in args.servers else ():
            for case in finals:
                comparison.search_vllm(case, step_tokens, args.vllm_floor)
    comparison.report(finals)


def compare_routing(args: argparse.Namespace) -> None:
    """Print the TTFT of each routing policy on the agent workload."""
    costs = load_costs(args.results)
    work = Work.of(synthetic("agent", 256), costs.step)
    print_head("Workers", "Store cache", "Routing", "Requests/s", "Median TTFT, ms", "÷ round-robin", "Cached tokens")
    for workers in args.workers:
        rate = 0.25 * work.colocated_rate(workers, 256, LatencySlos())  # Round-robin without a store keeps up with it.
        requests = synthetic("agent", round(rate * args.seconds))
        for store_cache in (True, False):
            medians_ms = []
            for routing in ("round-robin", "least-loaded", "cache-aware"):
                settings = DispatchSettings(routing=routing)
                layout = Layout(settings, workers // 2, workers - workers // 2, store_cache=store_cache)
                run = simulate(layout, costs, requests, rate, LatencySlos())
                assert run.ttft_ms and run.cached_tokens is not None and not run.failed, run.failures
                medians_ms.append(run.ttft_ms.p50)
                times = f"{medians_ms[-1]:.0f}", f"{medians_ms[-1] / medians_ms[0]:.2f}"
                cached = f"{run.cached_tokens / run.prompt_tokens:.0%}"
                print_row(workers, "on" if store_cache else "off", routing, f"{rate:.3g}", *times, cached)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.goodput", description=__doc__)
    commands = parser.add_subparsers(required=True)

    def command(name: str, run, needs_results: bool = False) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run)
        keep = "Keep the measured costs and the runs here, and go on from those that exist."
        subparser.add_argument("--results", type=Path, required=needs_results, metavar="FOLDER", help=keep)
        return subparser

    modes, probe = command("modes", compare_modes), command("probe", probe_auto, needs_results=True)
    for flag, values in zip(
        ("--workers", "--workloads", "--itl-steps", "--ttft-prompts"), zip(*CELLS, strict=True), strict=True
    ):
        choices = sorted(set(values))
        for each in (modes, probe):
            each.add_argument(flag, type=type(choices[0]), nargs="+", choices=choices, default=choices)
    modes.add_argument("--modes", nargs="*", choices=MODES, default=MODES, help="Search only for these.")
    probe.add_argument("--times", type=float, default=TARGET_RATIO, help="The multiple (default: %(default)s).")
    flag = command("plot", draw_grid, needs_results=True).add_argument
    flag("--workers", type=int, choices=[2, 8], default=8)
    flag("--ttft-prompts", type=int, choices=TTFT_PROMPTS, default=5)
    flag("--output", type=Path, default=Path("docs/goodput.svg"), metavar="FILE", help="Default: %(default)s.")
    real = command("real", compare_real, needs_results=True)
    flag = real.add_argument
    flag("--servers", nargs="*", choices=KINDS, default=KINDS, help="Search only among these.")
    flag("--simulate-only", action="store_true", help="Start no server.")
    pair = f"Use these objectives, in lone steps and lone prompts. Repeat it; the default is {REAL_OBJECTIVES}."
    flag("--objectives", type=float, nargs=2, action="append", metavar=("ITL", "TTFT"), help=pair)
    flag("--requests", type=int, help="Send this many in a run, and not enough for 60 latencies of a lone request.")
    flag("--vllm-steps", type=int, nargs="+", default=[16, 64], help="Try these step sizes (default: %(default)s).")
    floor = "Try vLLM at no less than this share of our goodput (default: %(default)s)."
    flag("--vllm-floor", type=float, default=0.5, metavar="SHARE", help=floor)
    add_peers_flag(real)
    routing = command("routing", compare_routing)
    routing.add_argument("--workers", type=int, nargs="+", default=[8])
    routing.add_argument("--seconds", type=float, default=30, help="The length of a run (default: %(default)s).")
    args = parser.parse_args(arguments)
    gc.set_threshold(200_000)  # A simulation makes many objects, and few cycles.
    args.run(args)


if __name__ == "__main__":
    main()
