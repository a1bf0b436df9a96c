"""Measure the machine's limits and each server in alternating rounds, and print a Markdown table of medians."""

import argparse
import shlex
import signal
import sys
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import aiohttp

from benchmarks.yardstick import Figures, servers
from benchmarks.yardstick.model import DEFAULT_MODEL, Model
from benchmarks.yardstick.peers import GGUF_FORMATS, add_peers_flag
from benchmarks.yardstick.report import LIMIT, Results, Run, describe_host, markdown
from benchmarks.yardstick.servers import Round, Server
from benchmarks.yardstick.workloads import USUAL, Workload, mixed

SERVERS_HELP = f"""Measure these, with commas between them: clusterctl, baseline, vllm, vllm-N (with steps of N tokens),
llama.cpp-FORMAT, clusterctl-FORMAT (on the same GGUF file, without speculation), and the name of any --variant.
The formats are {", ".join(GGUF_FORMATS)}."""
WORKLOADS = [*USUAL, "mixed", "divergence"]


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.yardstick", description=__doc__)
    flag, names = parser.add_argument, partial(str.split, sep=",")
    flag("--servers", type=names, default="clusterctl", help=SERVERS_HELP)
    flag("--workloads", type=names, default=list(USUAL), help=f"Run some of {','.join(WORKLOADS)} (default: four).")
    flag("--model", default=DEFAULT_MODEL, help="Measure this hub model or folder (default: %(default)s).")
    flag("--rounds", type=int, default=3, help="Give each server this many turns (default: %(default)s).")
    flag("--variant", action="append", default=[], metavar="NAME=FLAGS", help="Name a clusterctl with more `up` flags.")
    flag("--baseline", type=Path, metavar="PYTHON", help="Run `baseline` with this Python of another checkout.")
    flag("--rate", type=float, default=1, help="Send this many requests a second in `mixed` (default: %(default)s).")
    flag("--no-limits", action="store_true", help="Do not measure the machine's limits.")
    flag("--output", type=Path, metavar="FILE", help="Write the results here, and the servers' logs beside them.")
    add_peers_flag(parser)
    args = parser.parse_args(arguments)
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}; choose from {', '.join(WORKLOADS)}")
    if args.rounds < 1 or not args.rate > 0:
        parser.error("--rounds and --rate must be above 0")
    if "mixed" in args.workloads and args.no_limits:
        parser.error("mixed takes its objectives from the limits; leave --no-limits out")
    if not all("=" in variant for variant in args.variant):
        parser.error("write a variant as NAME=FLAGS, such as --variant 'always=--disaggregate always'")
    args.variant = dict(variant.split("=", 1) for variant in args.variant)
    args.output = args.output or args.peers.folder / "results" / time.strftime("%Y%m%d-%H%M%S.json")
    return args


def prepare(args: argparse.Namespace, model: Model) -> dict[str, Server]:
    """Check every server and make its files, so that nothing else runs during the rounds."""
    chosen = {} if args.no_limits else {LIMIT: servers.limits(model)}
    reference = args.peers.reference(model) if "divergence" in args.workloads else None
    for name in args.servers:
        if name in args.variant:
            chosen[name] = servers.this_checkout(model.folder, shlex.split(args.variant[name]), reference)
        else:
            chosen[name] = servers.named(name, model, args.peers, args.baseline, reference)
    return chosen


def workloads_of(args: argparse.Namespace, results: Results) -> dict[str, Workload]:
    chosen = {name: USUAL[name] for name in args.workloads if name in USUAL}
    cold_ms, token_ms = (results.median(LIMIT, f) for f in ("prefix.cold_first_token_ms", "single.token_ms"))
    if "mixed" in args.workloads and cold_ms and token_ms:
        chosen["mixed"] = partial(mixed, rate=args.rate, first_token_ms=5 * cold_ms, gap_ms=10 * token_ms)
    return chosen


def run_once(name: str, server: Server, turn: Round, results: Results, output: Path) -> None:
    """Give one server its turn, and save each figure as it comes. A failure ends only this turn."""
    run, start = Run(name, turn.number, error="it was interrupted"), time.monotonic()
    log = output.with_suffix(".logs") / f"{name}-{turn.number}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    results.runs.append(run)

    def record(figures: Figures) -> None:
        run.figures |= figures
        run.seconds = round(time.monotonic() - start, 1)
        results.save(output)

    try:
        server.run(turn, log, record)
        run.error = None
    except (RuntimeError, OSError, aiohttp.ClientError) as error:
        run.error = f"{error}; see {log}"
    record({})
    shown = ", ".join(f"{figure} {value:.4g}" for figure, value in run.figures.items())
    print(f"Round {turn.number}, {name}, {run.seconds:.0f} s: {run.error or shown}", file=sys.stderr)


def run_rounds(args: argparse.Namespace, chosen: Mapping[str, Server], results: Results) -> None:
    """Run every server once in each round. The limits are measured before each round, and after the last."""
    for number in range(1, args.rounds + 1):
        for name, server in chosen.items():
            run_once(name, server, Round(number, workloads_of(args, results)), results, args.output)
    if LIMIT in chosen:
        run_once(LIMIT, chosen[LIMIT], Round(args.rounds + 1, {}), results, args.output)


def main() -> None:
    args = parse(sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        model = Model.fetch(args.model)
        chosen = prepare(args, model)
    except (RuntimeError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    results = Results(model.name, describe_host(), shlex.join(sys.argv[1:]))
    print(f"The results go to {args.output}.", file=sys.stderr)
    try:
        run_rounds(args, chosen, results)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        print(markdown(results))
    sys.exit(any(run.error for run in results.runs))


if __name__ == "__main__":
    main()
