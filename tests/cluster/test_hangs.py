import asyncio
import subprocess
import sys

import psutil
import pytest

from cluster.process import hangs
from cluster.process.service import first_of
from cluster.stores.service import StoreService
from tests.support.stores import running_store

BLOCKED_LOOP = """
import asyncio, threading
from cluster.process import hangs

async def wait_for_ever():
    hangs.CHECK_EVERY_S = 0.01
    hangs.exit_if_loop_hangs(silence_s=0.05)
    threading.Event().wait()

asyncio.run(wait_for_ever())
"""


@pytest.fixture(autouse=True)
def _quick_checks(monkeypatch):
    monkeypatch.setattr(hangs, "CHECK_EVERY_S", 0.01)


@pytest.mark.parametrize("failure", ["waits", "raises"])
def test_a_process_hangs_only_once_it_has_stopped_answering(failure):
    answers = iter(range(20))

    async def ping():
        if next(answers, None) is not None:
            return
        if failure == "raises":
            raise ConnectionError
        await asyncio.Event().wait()

    assert asyncio.run(hangs.hung(ping, silence_s=0.05)) == "it did not answer for 0.05 s"
    assert next(answers, None) is None


@pytest.mark.parametrize("kind", ["vineyard", "valkey"])
def test_a_stopped_store_is_replaced(kind):
    async def scenario(service):
        await first_of(service.keep_running(lambda line: None), service.next_restart())
        assert (service.restarts, service.last_error) == (1, "its process was stopped")

    with running_store(kind) as store:
        stopped = psutil.Process(store.pid)
        stopped.suspend()
        asyncio.run(scenario(StoreService(store, 60)))
        assert not stopped.is_running()
        store.ping()


def test_a_process_whose_event_loop_hangs_ends_and_shows_where():
    done = subprocess.run([sys.executable, "-c", BLOCKED_LOOP], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "this process hangs" in done.stderr and "in wait_for_ever" in done.stderr
