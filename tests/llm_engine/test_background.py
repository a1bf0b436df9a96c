import asyncio

from llm_engine.spec.background import BackgroundTasks


def test_a_task_that_raises_is_logged_counted_and_started_again(caplog):
    outcomes = [RuntimeError("the ping broke"), None]

    async def run():
        if error := outcomes.pop(0):
            raise error

    async def main():
        tasks = BackgroundTasks()
        await tasks.start("ping", run)
        return tasks.failures

    assert asyncio.run(main()) == {"ping": 1}
    assert not outcomes
    assert "'ping' failed" in caplog.text and "the ping broke" in caplog.text


def test_closing_cancels_a_task_and_counts_no_failure():
    async def main():
        tasks = BackgroundTasks()
        task = tasks.start("wait", asyncio.Event().wait)
        await asyncio.sleep(0)
        await tasks.close()
        return task.cancelled(), tasks.failures

    assert asyncio.run(main()) == (True, {})
