"""Measure the machine's limits and each server in alternating rounds, and print a Markdown table of medians."""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks.yardstick import COLD_PROMPT_TOKENS, Figures, servers
from benchmarks.yardstick.model import DEFAULT_MODEL, Model
from benchmarks.yardstick.peers import GGUF_FORMATS, add_peers_flag
from benchmarks.yardstick.report import LIMIT, PEAK, Results, Run, describe_host, markdown
from benchmarks.yardstick.servers import Round, Server
from benchmarks.yardstick.workloads import FIXED, USUAL, Workload, mixed

SERVERS_HELP = f"""Measure these, with commas between them: clusterctl, vllm, vllm-N (with steps of N tokens),
openvino-int8, openvino-int4, llama.cpp-FORMAT, clusterctl-FORMAT (on the same GGUF file, without speculation), and the
name of any --variant or --baseline. The formats are {", ".join(GGUF_FORMATS)}."""
BASELINE_HELP = """Name a clusterctl that runs with the Python of another checkout, and with more `up` flags. Without a
name it is called `baseline`."""
WORKLOADS = [*FIXED, "mixed", "divergence"]


class Baseline(NamedTuple):
    name: str
    python: Path
    flags: list[str]


def baseline(text: str) -> Baseline:
    """Read `[NAME=]PYTHON [FLAGS]`. A path with spaces needs quotes, unless it stands alone."""
    named = re.match(r"([^\s/=]+)=(.*)", text, re.DOTALL)
    name, command = named.groups() if named else ("baseline", text)
    try:
        python, *flags = [command] if os.path.isfile(command) else shlex.split(command)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} lacks a Python or a closing quote") from None
    return Baseline(name, Path(python).expanduser(), flags)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.yardstick", description=__doc__)
    flag, names = parser.add_argument, partial(str.split, sep=",")
    flag("--servers", type=names, default="clusterctl", help=SERVERS_HELP)
    flag(
        "--workloads",
        type=names,
        default=",".join(USUAL),
        help=f"Run some of {','.join(WORKLOADS)} (default: %(default)s).",
    )
    flag("--model", default=DEFAULT_MODEL, help="Measure this hub model or folder (default: %(default)s).")
    flag("--rounds", type=int, default=3, help="Give each server this many turns (default: %(default)s).")
    flag("--variant", action="append", default=[], metavar="NAME=FLAGS", help="Name a clusterctl with more `up` flags.")
    flag("--baseline", type=baseline, action="append", default=[], metavar="[NAME=]PYTHON [FLAGS]", help=BASELINE_HELP)
    flag("--rate", type=float, default=1, help="Send this many requests a second in `mixed` (default: %(default)s).")
    flag("--no-limits", action="store_true", help="Measure only the peak rates, and not the limits of bf16.")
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
    own_names = [variant.split("=")[0] for variant in args.variant] + [each.name for each in args.baseline]
    if taken := [name for name in own_names if own_names.count(name) > 1 or name in (LIMIT, PEAK)]:
        parser.error(f"the name {taken[0]} is taken; give each --variant and --baseline its own, as NAME=...")
    if unused := [each.name for each in args.baseline if each.name not in args.servers]:
        parser.error(f"--baseline {unused[0]} would not run; add that name to --servers")
    args.variant = dict(variant.split("=", 1) for variant in args.variant)
    args.baseline = {each.name: each for each in args.baseline}
    args.output = args.output or args.peers.folder / "results" / time.strftime("%Y%m%d-%H%M%S.json")
    return args


def prepare(args: argparse.Namespace, model: Model) -> dict[str, Server]:
    """Check every server and make its files, so that nothing else runs during the rounds."""
    chosen = {} if args.no_limits else {LIMIT: servers.limits(model)}
    reference = args.peers.reference(model) if "divergence" in args.workloads else None
    for name in args.servers:
        if name in args.variant:
            chosen[name] = servers.this_checkout(model.folder, shlex.split(args.variant[name]), reference)
        elif other := args.baseline.get(name):
            chosen[name] = servers.other_checkout(model.folder, other.python, other.flags)
        else:
            chosen[name] = servers.named(name, model, args.peers, reference)
    return chosen


def prepare_peak(folder: Path) -> Server | None:
    try:
        return servers.peak(folder)
    except RuntimeError as error:
        print(f"The peak rates and their shares are left out: {error}", file=sys.stderr)
        return None


def workloads_of(args: argparse.Namespace, results: Results) -> dict[str, Workload]:
    chosen = {name: FIXED[name] for name in args.workloads if name in FIXED}
    cold_ms, token_ms = (results.median(LIMIT, f) for f in ("prefix.cold_first_token_ms", "single.token_ms"))
    if "mixed" in args.workloads and cold_ms and token_ms:
        chosen["mixed"] = partial(mixed, rate=args.rate, first_token_ms=5 * cold_ms, gap_ms=10 * token_ms)
    return chosen


def run_once(name: str, server: Server, turn: Round, results: Results, output: Path) -> Figures:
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
    return run.figures


def run_rounds(args: argparse.Namespace, chosen: Mapping[str, Server], peak: Server | None, results: Results) -> None:
    """Run every server once in each round.

    The limits are measured before each round and after the last. The peak rates are measured around every turn.
    """
    turns = [(number, name) for number in range(1, args.rounds + 1) for name in chosen]
    if LIMIT in chosen:
        turns.append((args.rounds + 1, LIMIT))

    def measure_peak(number: int) -> Figures:
        return run_once(PEAK, peak, Round(number, {}), results, args.output) if peak else {}

    for number, name in turns:
        read_gb_per_s = measure_peak(number).get("peak.read_gb_per_s")
        run_once(name, chosen[name], Round(number, workloads_of(args, results), read_gb_per_s), results, args.output)
    measure_peak(args.rounds + 1)


def main() -> None:
    args = parse(sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        model = Model.fetch(args.model)
        chosen = prepare(args, model)
    except (RuntimeError, OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
    results = Results(model.name, describe_host(), shlex.join(sys.argv[1:]))
    results.cold_prompt_operations = model.prefill_operations(COLD_PROMPT_TOKENS)
    print(f"The results go to {args.output}.", file=sys.stderr)
    try:
        with tempfile.TemporaryDirectory() as folder:
            run_rounds(args, chosen, prepare_peak(Path(folder)), results)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        print(markdown(results))
    sys.exit(any(run.error for run in results.runs))


if __name__ == "__main__":
    main()
