import asyncio
import subprocess
import sys

from cluster.process import service
from cluster.process.service import Service, first_of
from llm_engine.spec.errors import StartError


def test_quick_deaths_wait_ever_longer_until_one_life_lasts():
    waits = service.Backoff()
    assert [waits.delay_s(served_s) for served_s in (1, 1, 0, 0, 0, 0, 0, 0, 60, 1)] == [
        0,
        1,
        2,
        4,
        8,
        16,
        30,
        30,
        0,
        1,
    ]


class Scripted(Service):
    def __init__(self, starts, ends):
        super().__init__("part", start_timeout_s=0.05)
        self.starts, self.ends = iter(starts), iter(ends)
        self.cleared, self.finished = 0, asyncio.Event()

    async def _start(self):
        outcome = next(self.starts)
        if outcome == "hangs":
            await asyncio.Event().wait()
        if outcome == "fails":
            raise StartError("no memory")

    async def _ended(self):
        for cause in self.ends:
            return cause
        self.finished.set()
        return await asyncio.Event().wait()

    async def _clean_up(self):
        self.cleared += 1


def test_a_part_is_started_again_until_it_serves_and_a_drain_is_no_error(monkeypatch):
    monkeypatch.setattr(service, "FIRST_DELAY_S", 0.01)
    part, said = Scripted(["fails", "hangs", "serves", "serves"], ["killed", None]), []
    asyncio.run(first_of(part.keep_running(said.append), part.finished.wait()))
    late = "part did not start within 0.05 s; raise --start-timeout"
    assert said == [
        "part: killed; restarting now",
        "part: no memory; restarting in 0.01 s",
        f"part: {late}; restarting in 0.02 s",
        "part is back",
        "part is back",
    ]
    assert (part.restarts, part.drains, part.cleared, part.last_error) == (3, 1, 4, late)


def test_a_failure_that_nobody_foresaw_is_logged_and_counted_and_the_part_comes_back(monkeypatch, caplog):
    def failing_once(step):
        errors = [RuntimeError(step.__name__)]

        async def run():
            if errors:
                raise errors.pop()
            return await step()

        return run

    monkeypatch.setattr(service, "FIRST_DELAY_S", 0.001)
    part, said = Scripted(["serves"], []), []
    part._ended, part._clean_up, part._start = map(failing_once, (part._ended, part._clean_up, part._start))
    asyncio.run(first_of(part.keep_running(said.append), part.finished.wait()))
    assert [line.split(";")[0] for line in said] == [
        *(f"part: RuntimeError: {step}" for step in ("_ended", "_clean_up", "_start")),
        "part is back",
    ]
    assert (part.restarts, caplog.text.count("Traceback")) == (3, 3)


OUT_OF_FILES = """
import logging, os, resource, threading
from cluster.process.open_files import watch_open_files

resource.setrlimit(resource.RLIMIT_NOFILE, (32, 64))
logged = threading.Event()
logging.root.addHandler(handler := logging.Handler())
handler.emit = lambda record: (print(record.getMessage()), logged.set())
watch_open_files()
try:
    while True:
        os.dup(1)
except OSError:
    logged.wait(60)
"""


def test_a_process_gets_its_hard_limit_of_open_files_and_logs_when_they_run_out():
    said = subprocess.run([sys.executable, "-c", OUT_OF_FILES], capture_output=True, text=True, check=True).stdout
    assert "of its 64 open files in use" in said and "ulimit -n" in said
