"""Count a batch's results, and show them on standard error: as a bar on a terminal, and otherwise as lines."""

import sys
from time import monotonic
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeRemainingColumn

from clusterctl.batch.lines import Line
from clusterctl.batch.results import LineFailure, LineResponse
from clusterctl.bench.client import printable

LOG_INTERVAL_S = 10.0


class BatchProgress:
    """Show how many lines are done, how many failed, and how fast tokens come."""

    def __init__(self, total: int, done: int, failed: int) -> None:
        self.total, self.done, self._failed = total, done, failed
        self._output_tokens, self._has_shown_failure = 0, False
        self._started_s = self._logged_s = monotonic()
        console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (BarColumn(), "{task.description}", TimeRemainingColumn())
        self._bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self._bar.add_task(str(self), total=total, completed=done)

    def __enter__(self) -> Self:
        if self.done < self.total:  # Otherwise the last line says the same at once.
            print(self, file=sys.stderr)
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        print(self, file=sys.stderr)

    def __str__(self) -> str:
        text = f"{self.done:,}/{self.total:,} lines done, {self._failed:,} failed"
        if self._output_tokens:
            text += f", {self._output_tokens / (monotonic() - self._started_s):,.0f} output tokens/s"
        return text

    def add(self, line: Line, response: LineResponse | None, failure: LineFailure | None) -> None:
        """Count a result. The first failure is shown at once, since all lines may share its cause."""
        self.done += 1
        if failure:
            self._failed += 1
        elif response:
            usage = response.body.get("usage") or {}
            self._output_tokens += usage.get("completion_tokens") or usage.get("output_tokens") or 0
        if failure and not self._has_shown_failure:
            self._has_shown_failure = True
            message = failure.message if line.error else f"line {line.number}: {failure.message}"
            self._bar.console.print(f"The first failure is on {printable(message)}")
        self._bar.update(self._task, completed=self.done, description=str(self))
        if self._bar.disable and monotonic() - self._logged_s >= LOG_INTERVAL_S:
            self._logged_s = monotonic()
            print(self, file=sys.stderr)
