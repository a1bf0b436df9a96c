"""Print saved results as a Markdown table of medians."""

import argparse
import os
import platform
import re
import statistics
from pathlib import Path

import msgspec
import psutil

from benchmarks.yardstick import Figures
from benchmarks.yardstick.shares import shares

LIMIT, PEAK = "limit", "peak"  # These take turns as the servers do.
# Each figure has its row's label and its number of decimals.
ROWS = {
    "single.token_ms": ("ms per token", 1),
    "single.first_token_ms": ("TTFT, ms", 0),
    "batch.output_tokens_per_s": ("output tokens/s", 1),
    "prefix.cold_first_token_ms": ("cold TTFT, ms", 0),
    "prefix.warm_first_token_ms": ("warm TTFT, ms", 1),
    "stall.quiet_gap_ms": ("usual ITL, ms", 1),
    "stall.freeze_ms": ("worst ITL during a long prompt, ms", 1),
    "stall.long_first_token_ms": ("TTFT of the long prompt, ms", 0),
    "long.first_token_ms": ("TTFT, ms", 0),
    "long.token_ms": ("ms per token", 1),
    "mixed.met_percent": ("requests that meet both objectives, %", 0),
    "divergence.kl": ("KL divergence from float32", 4),
    "divergence.logprob_error": ("mean logprob error", 4),
    "divergence.top1_percent": ("same top token, %", 1),
    "memory.weights_mb": ("weights, MB", 0),
    "memory.active_weights_mb": ("weights that a token reads, MB", 0),
    "memory.token_kv_bytes": ("KV of a token, bytes", 0),
    "peak.integer_gop_per_s": ("integer rate, GOP/s", 0),
    "peak.read_gb_per_s": ("read rate, GB/s", 1),
    "share.prefill_percent": ("cold TTFT, % of the integer rate", 0),
    "share.decode_percent": ("single, % of the read rate", 0),
    "share.attention_percent": ("attention in long, % of the read rate", 0),
}


class Run(msgspec.Struct):
    """A run is one server's turn in one round. If it fails, it keeps the figures that it had by then."""

    server: str
    round: int
    figures: Figures = {}
    seconds: float = 0
    error: str | None = None


class Results(msgspec.Struct):
    model: str
    host: str
    command: str
    runs: list[Run] = []  # in the order in which they ran
    cold_prompt_operations: float = 0

    def median(self, server: str, figure: str) -> float | None:
        turns = [run.figures | self._shares(index) for index, run in enumerate(self.runs) if run.server == server]
        values = [figures[figure] for figures in turns if figure in figures]
        return statistics.median(values) if values else None

    def _shares(self, index: int) -> Figures:
        """Return a run's shares of the mean of the peak rates that were measured just before and just after it."""
        run, neighbours = self.runs[index], self.runs[max(0, index - 1) : index + 2]
        peaks = [other.figures for other in neighbours if other.server == PEAK and other.figures]
        if not peaks:
            return {}
        rates = {name: statistics.mean(peak[name] for peak in peaks) for name in peaks[0]}
        first = next(other for other in self.runs if other.server == run.server)  # Only that turn gives the sizes.
        sizes = {name: size for name, size in first.figures.items() if name.startswith("memory.")}
        return shares(run.figures | sizes | rates, self.cold_prompt_operations)

    def save(self, file: Path) -> None:
        partial = file.with_name(f"{file.name}.partial")
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(self)))
        partial.replace(file)


def load(file: Path) -> Results:
    return msgspec.json.decode(file.read_bytes(), type=Results)


def markdown(results: Results) -> str:
    servers = list(dict.fromkeys(run.server for run in results.runs))
    rows = [["Workload", "Figure", *servers], ["---"] * (2 + len(servers))]
    for figure, (label, decimals) in ROWS.items():
        medians = [results.median(server, figure) for server in servers]
        if any(median is not None for median in medians):
            rows.append([figure.split(".")[0], label, *("" if m is None else f"{m:,.{decimals}f}" for m in medians)])
    rows.append(["", "runs", *(str(sum(r.server == s and not r.error for r in results.runs)) for s in servers)])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    failures = [f"{run.server} failed in round {run.round}: {run.error}" for run in results.runs if run.error]
    return "\n\n".join([f"These are medians for {results.model} on {results.host}.", table, *failures])


def instruction_sets() -> list[str]:
    """Return those of the processor's features that decide the speed of matrix products."""
    features = _cpu_info("flags|Features").split()
    known = ["avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "asimd", "asimddp", "bf16"]
    return [name for name in known if name in features]


def describe_host() -> str:
    cores, memory_gib = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    processor = _cpu_info("model name") or platform.machine()
    return f"{cores} cores of {processor} ({', '.join(instruction_sets())}) with {memory_gib:.0f} GiB of memory"


def _cpu_info(key: str) -> str:
    found = re.search(rf"^(?:{key})\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.yardstick.report", description=__doc__)
    parser.add_argument("file", type=Path)
    print(markdown(load(parser.parse_args().file)))
