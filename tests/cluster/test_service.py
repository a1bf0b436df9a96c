import asyncio
import socket

import pytest

from cluster.process import backoff
from cluster.process.rpc import CallError, ChannelClosedError, RpcChannel
from cluster.process.service import Service, first_of
from llm_engine.spec.errors import StartError


def test_quick_deaths_wait_ever_longer_until_one_life_lasts():
    waits = backoff.Backoff()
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
    monkeypatch.setattr(backoff, "FIRST_DELAY_S", 0.01)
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
    assert (part.restarts, part.cleared, part.last_error) == (4, 4, late)


def test_every_call_ends_with_its_result_its_error_or_the_channels_end():
    async def divide(a, b):
        return a / b

    async def scenario():
        ours, theirs = socket.socketpair()
        caller = await RpcChannel.over(ours, {})
        callee = await RpcChannel.over(theirs, {"divide": divide, "hang": asyncio.Event().wait})
        hanging = asyncio.create_task(caller.call("hang"))
        assert await asyncio.gather(caller.call("divide", 6, 3), caller.call("divide", 1, 4)) == [2, 0.25]
        with pytest.raises(CallError, match="by zero"):
            await caller.call("divide", 1, 0)
        callee.close()
        for call in (hanging, caller.call("divide", 1, 1)):
            with pytest.raises(ChannelClosedError):
                await call

    asyncio.run(scenario())
