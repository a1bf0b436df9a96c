"""Carry out one `clusterctl bench` command, from the first request to the reports."""

import asyncio
import os
import platform
import re
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import msgspec
import psutil
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from clusterctl.bench.client import Server
from clusterctl.bench.compare import Comparison, compare, recommend
from clusterctl.bench.measure import BenchPlan, measure
from clusterctl.bench.page import render_page
from clusterctl.bench.results import BenchReport
from clusterctl.bench.summary import show
from clusterctl.errors import UsageError


class Session:
    """Measure, show the progress, and keep the reports on disk up to date."""

    def __init__(self, workload: str, plan: BenchPlan, out: Path | None) -> None:
        now = datetime.now().astimezone()
        out = out or Path()
        if out.is_dir():
            out /= f"bench-{now:%Y%m%d-%H%M%S}"
        stem = out.with_suffix("") if out.suffix in (".json", ".html") else out
        if not (stem.parent.is_dir() and os.access(stem.parent, os.W_OK)):
            raise UsageError(
                f"cannot write reports in {stem.parent.absolute()}; give --out a path in a writable folder"
            )
        self._json_file, self._html_file = Path(f"{stem}.json"), Path(f"{stem}.html")
        self._plan = plan
        columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), "{task.fields[failed]} failed")
        console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._progress = Progress(
            *columns, TimeElapsedColumn(), console=console, refresh_per_second=2, disable=not console.is_terminal
        )
        self.report = BenchReport(
            started=now.isoformat(timespec="seconds"),
            workload=workload,
            seed=plan.seed,
            prompt_form=plan.client.prompt_form,
            objectives=plan.objectives,
            recommendation=None,
            results=[],
            machine=_describe_machine(),
        )

    def measure(self, server: Server) -> None:
        with self._progress:
            result = asyncio.run(measure(server.url, server, self._plan, self._progress))
        self._save(replace(self.report, results=[result]))

    def compare(self, comparison: Comparison) -> None:
        """Measure each layout. Save after each, so that an interrupted comparison keeps what it has."""
        with self._progress:
            for result in compare(comparison, self._plan, self._progress):
                results = [*self.report.results, result]
                recommendation = recommend(results, comparison.model, comparison.config)
                self._save(replace(self.report, results=results, recommendation=recommendation))

    def show(self, as_json: bool) -> None:
        if as_json:
            print(msgspec.json.encode(self.report).decode())
        else:
            show(self.report, Console(markup=False, emoji=False, highlight=False))
        self._progress.console.print(f"\nWrote {self._json_file} and {self._html_file}")

    def _save(self, report: BenchReport) -> None:
        self.report = report
        try:
            self._json_file.write_bytes(msgspec.json.format(msgspec.json.encode(report), indent=1))
            self._html_file.write_text(render_page(report), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {error.filename or 'the reports'}: {error.strerror}") from None


def _describe_machine() -> str:
    cpu_info = Path("/proc/cpuinfo")
    named = cpu_info.exists() and re.search(r"^model name\s*: (.*)$", cpu_info.read_text(), re.MULTILINE)
    memory_gib = psutil.virtual_memory().total / 2**30
    return f"{psutil.cpu_count()} threads of {named[1] if named else platform.machine()}, with {memory_gib:.0f} GiB"
