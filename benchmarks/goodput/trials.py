"""Run a workload once at one rate, judge it by several objectives at once, and keep the outcome in a file."""

import asyncio
import math
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from clusterctl.bench.client import TimedReply
from clusterctl.bench.results import LatencySlos
from clusterctl.bench.search import GOOD_SHARE, SUSTAINED_SHARE
from clusterctl.bench.statistics import meets, record_of
from clusterctl.bench.workloads import BenchRequest, schedule


@dataclass
class Misses:
    """How many requests missed one pair of objectives. A request may miss both."""

    either: int = 0  # with those that failed
    ttft: int = 0
    itl: int = 0


@dataclass
class Outcome:
    """What came of a run, which may have been ended early."""

    requests: int
    misses: dict[str, Misses]  # by the name of the objectives
    ended: int = 0
    failed: int = 0
    sustained_share: float = 0.0  # the rate at which requests were completed, over that at which they were sent

    def met_share(self, objectives: str) -> float:
        """Return the share that met the objectives, or that still could when the run was ended."""
        return (self.requests - self.misses[objectives].either) / self.requests

    def passes(self, objectives: str) -> bool | None:
        """Tell whether the run counts as goodput. Return None if it was ended too early to tell."""
        if objectives not in self.misses:
            return None
        if self.met_share(objectives) < GOOD_SHARE:
            return False
        return self.sustained_share >= SUSTAINED_SHARE if self.ended == self.requests else None


async def offer(
    send: Callable[[int, BenchRequest], Awaitable[TimedReply]],
    requests: Sequence[BenchRequest],
    rate: float,
    objectives: Mapping[str, LatencySlos],
    wanted: Sequence[str] = (),
) -> Outcome:
    """Send the requests at this rate. End as soon as the run can pass none of the `wanted` objectives, if any."""
    loop = asyncio.get_running_loop()
    outcome = Outcome(len(requests), {name: Misses() for name in objectives})
    over, start_s = asyncio.Event(), loop.time()
    tasks: set[asyncio.Task[None]] = set()

    async def judge(index: int) -> None:
        record = record_of(await send(index, requests[index]), 0.0)
        outcome.ended += 1
        outcome.failed += record.error is not None
        for name, slos in objectives.items():
            if not meets(record, slos):
                misses = outcome.misses[name]
                misses.either += 1
                if record.error is None:
                    misses.ttft += not meets(record, LatencySlos(ttft_ms=slos.ttft_ms))
                    misses.itl += not meets(record, replace(slos, ttft_ms=None))
        if outcome.ended == len(requests):
            outcome.sustained_share = (outcome.ended - outcome.failed) / (loop.time() - start_s) / rate
            over.set()
        elif wanted and all(outcome.passes(name) is False for name in wanted):
            over.set()

    def start(work: Awaitable[None]) -> None:
        tasks.add(task := group.create_task(work))
        task.add_done_callback(tasks.discard)

    async def send_all() -> None:
        for index, due_s in enumerate(schedule(requests, rate)):
            await asyncio.sleep(start_s + due_s - loop.time())
            start(judge(index))

    async with asyncio.TaskGroup() as group:
        start(send_all())
        await over.wait()
        for task in tasks:
            task.cancel()
    return outcome


def commonest(reasons: Sequence[str], count: int = 4) -> str:
    """Describe the commonest reasons of routes, whatever figures they hold."""
    counts = Counter(re.sub(r"\d[\d.,]*", "N", reason) for reason in reasons if reason)
    return "; ".join(f"{times / counts.total():.0%} {reason}" for reason, times in counts.most_common(count))


@dataclass(frozen=True)
class Trial:
    """One run of one layout."""

    case: str  # what is common to the layouts that are compared
    layout: str
    rung: int
    outcome: Outcome
    cpu_s: float = 0.0  # what it cost to simulate


class Trials:
    """The trials so far. Each is added to a file of JSON lines, from which a later search goes on."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        lines = file.read_bytes() if file and file.exists() else b""
        self.all = msgspec.json.Decoder(Trial).decode_lines(lines)

    def add(self, trial: Trial) -> None:
        self.all.append(trial)
        if self._file:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("ab") as file:
                file.write(msgspec.json.encode(trial) + b"\n")

    def passes(self, case: str, layout: str, rung: int, objectives: str) -> bool | None:
        """Tell what is known of a rung. One that passed above one that failed was luck, and does not count."""
        verdicts = [
            (trial.rung, trial.outcome.passes(objectives))
            for trial in self.all
            if (trial.case, trial.layout) == (case, layout)
        ]
        failed = min((tried for tried, verdict in verdicts if verdict is False), default=math.inf)
        if rung >= failed:
            return False
        return True if any(verdict and rung <= tried < failed for tried, verdict in verdicts) else None

    def first_failure(self, case: str, layout: str, objectives: str) -> Trial | None:
        """Return the slowest trial of a layout that failed."""
        failed = [
            trial
            for trial in self.all
            if (trial.case, trial.layout) == (case, layout) and trial.outcome.passes(objectives) is False
        ]
        return min(failed, key=lambda trial: trial.rung, default=None)

    def best(self, case: str, objectives: str, layout: str | None = None) -> tuple[str, int] | None:
        """Return the layout and the rung of the fastest trial that passed."""
        passed = [
            (trial.layout, trial.rung)
            for trial in self.all
            if trial.case == case and layout in (None, trial.layout) and trial.outcome.passes(objectives)
        ]
        passed.sort(key=lambda each: -each[1])
        return next((each for each in passed if self.passes(case, *each, objectives)), None)
