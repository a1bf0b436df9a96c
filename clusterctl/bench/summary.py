"""Put a report into words and tables, which are the same for the terminal and the HTML page."""

from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from clusterctl.bench.results import BenchReport, Goodput, Result, Run

_SHOWN_CAUSES = 5
_LATE_MS = 100
_TOO_SHORT = "The runs were too short to find the goodput; leave out --requests, or replay a longer trace."


class Table(NamedTuple):
    """A table whose cells are already formatted as text."""

    head: list[str]
    rows: list[list[str]]


class Section(NamedTuple):
    """One titled part of the report."""

    title: str
    lines: list[str]
    tables: list[Table]


def overview(report: BenchReport) -> Section:
    """Make the report's opening section. For a comparison, it has a row for each cluster."""
    lines = [f"Run on {report.machine}."] if report.machine else []
    if objectives := report.objectives:
        limits = (
            ("TTFT", objectives.ttft_ms),
            ("TPOT", objectives.tpot_ms),
            ("slowest tenth of a request's ITL", objectives.itl_ms),
        )
        lines.append(
            "Objectives: " + "; ".join(f"{what} within {limit:,g} ms" for what, limit in limits if limit) + "."
        )
    title = f"{report.workload} on {report.results[0].model}"
    if len(report.results) == 1:
        return Section(title, lines, [])
    if report.recommendation:
        lines += [f"Recommended: clusterctl up {report.recommendation.flags}", report.recommendation.reason]
    elif any(result.too_short for result in report.results):
        lines.append(f"No layout is recommended. {_TOO_SHORT}")
    else:
        lines.append("No cluster served the workload well enough to recommend; ease the objectives or the load.")
    searched = report.results[0].goodput is not None
    rows = []
    for result in report.results:
        cells = _run_cells(result.shown) if result.runs else ["-"] * len(_RUN_HEAD)
        rows.append([result.name, *([_goodput(result.goodput)] if searched else []), *cells])
    return Section(title, lines, [Table(["Flags", *(["Goodput, req/s"] if searched else []), *_RUN_HEAD], rows)])


def details(result: Result) -> Section:
    """Make the section about one server."""
    if result.error:
        return Section(result.name, [f"Not measured: {result.error}"], [])
    run, lines, tables = result.shown, [], []
    if result.cluster:
        lines.append(f"Cluster: {result.cluster}.")
    if result.goodput:
        lines.append(_TOO_SHORT if result.too_short else f"Goodput: {_goodput(result.goodput)} requests/s.")
        runs = sorted(result.runs, key=lambda run: run.load.rate or 0)
        rows = [[str(run.load), _number(run.requests_per_s), *_run_cells(run)] for run in runs]
        tables.append(Table(["Load", "Done, req/s", *_RUN_HEAD], rows))
    times = {
        "TTFT": run.ttft_ms,
        "TPOT": run.token_ms,
        "ITL, slowest tenth": run.slow_gap_ms,
        "ITL": run.gap_ms,
        "End-to-end latency": run.latency_ms,
    }
    rows = [[name, *map(_number, vars(spread).values())] for name, spread in times.items() if spread]
    tables.append(Table([f"ms, {run.load}", "Mean", "p50", "p90", "p99", "Max"], rows))
    return Section(result.name, lines + _run_lines(run), tables)


def show(report: BenchReport, console: Console) -> None:
    sections = [details(result) for result in report.results]
    for section in [overview(report), *sections] if len(sections) == 1 else [*sections, overview(report)]:
        console.print()
        console.print(section.title, style="bold")
        for line in section.lines:
            console.print(line, soft_wrap=True)
        for head, rows in section.tables:
            table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            table.add_column(head[0], overflow="fold")
            for name in head[1:]:  # narrow, so that a cluster's flags fit beside them
                table.add_column(name, justify="right", overflow="fold", max_width=8)
            for row in rows:
                table.add_row(*row)
            console.line()
            console.print(table)


_RUN_HEAD = ["Met", "Failed", "Tokens/s", "TTFT p90, ms", "TPOT p90, ms", "Slow ITL p90, ms"]


def _run_cells(run: Run) -> list[str]:
    met = "-" if run.met_share is None else f"{run.met_share:.0%}"
    times = [_number(spread.p90) if spread else "-" for spread in (run.ttft_ms, run.token_ms, run.slow_gap_ms)]
    return [met, str(run.failed), _number(run.output_tokens_per_s), *times]


def _run_lines(run: Run) -> list[str]:
    lines = [
        f"{run.requests:,} requests ({run.load}) took {run.duration_s:,.1f} s, and {run.failed:,} failed.",
        f"Throughput: {_number(run.requests_per_s)} requests/s, {_number(run.output_tokens_per_s)} output tokens/s.",
    ]
    if served := [record for record in run.records if record.error is None]:
        prompts, outputs = [each.prompt_tokens for each in served], [each.output_tokens for each in served]
        lines.append(f"Tokens in each request: {_lengths(prompts)} in, and {_lengths(outputs)} out.")
    if run.met_share is not None:
        lines.append(f"{run.met_share:.0%} of requests met the objectives.")
    if run.cached_tokens is None and run.ceiling_tokens:
        lines.append(f"The server does not report cache hits. The ceiling is {run.ceiling_tokens:,} prompt tokens.")
    elif run.cached_tokens is not None and run.ceiling_tokens:
        lines.append(
            f"Cache hits: {run.cached_tokens:,} of {run.prompt_tokens:,} prompt tokens "
            f"({run.cached_tokens / run.prompt_tokens:.1%}). The ceiling is {run.ceiling_tokens:,}, "
            f"so {run.cached_tokens / run.ceiling_tokens:.1%} of it was reached."
        )
    causes = list(run.failures.items())
    lines += [f"{count:,} failed with: {cause}" for cause, count in causes[:_SHOWN_CAUSES]]
    if others := sum(count for _, count in causes[_SHOWN_CAUSES:]):
        lines.append(f"{others:,} failed with other causes, which the JSON report lists.")
    if run.short:
        lines.append(f"{run.short:,} replies ended early, so the server did less work than was asked.")
    if run.late_ms > _LATE_MS:
        lines.append(f"The client sent requests up to {run.late_ms:,.0f} ms late; give it a core of its own.")
    return lines


def _lengths(tokens: list[int]) -> str:
    least, most = min(tokens), max(tokens)
    return f"{least:,}" if least == most else f"{least:,} to {most:,} (mean {sum(tokens) / len(tokens):,.0f})"


def _goodput(found: Goodput | None) -> str:
    if found is None:
        return "-"
    if found.too_short:
        return "unknown"
    if found.missed_rate is None:
        return f"at least {found.rate:.3g}"
    return f"{found.rate:.3g}" if found.rate else f"under {found.missed_rate:.3g}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
