import asyncio
import threading
from functools import partial

import pytest

from llm_engine.spec.errors import RequestError
from router.frontend.executor import FairExecutor


def test_tenants_take_turns_and_a_flood_fills_only_its_own_queue():
    async def scenario():
        executor, order, started, release = FairExecutor("work", 1, 5), [], threading.Event(), threading.Event()
        busy = asyncio.create_task(executor.run("flood", lambda: (started.set(), release.wait(60))))
        await asyncio.to_thread(started.wait, 60)
        names = ["flood"] * 5 + ["light"] * 3
        calls = [asyncio.create_task(executor.run(name, partial(order.append, name))) for name in names]
        await asyncio.sleep(0)
        with pytest.raises(RequestError, match="waiting for work"):
            await calls.pop(4)
        calls.pop().cancel()
        await asyncio.sleep(0)
        release.set()
        await asyncio.gather(busy, *calls)
        with pytest.raises(ZeroDivisionError):
            await executor.run("light", lambda: 1 / 0)
        executor.close()
        return order

    assert asyncio.run(scenario()) == ["flood", "light", "flood", "light", "flood", "flood"]
