"""The pacer on a simulated clock."""

import asyncio

from benchmarks.goodput.clock import SimulatedLoop
from node_runtime.kv_transfer.pacer import Pacer


def call_times(*spreads):
    """Each spread is (its time, the names of its calls, its span)."""
    loop, pacer, made = SimulatedLoop(), Pacer(), []

    async def main():
        for at_s, names, over_s in spreads:
            await asyncio.sleep(at_s - loop.time())
            pacer.spread([lambda name=name: made.append((name, loop.time())) for name in names], over_s)
        await asyncio.sleep(100)

    loop.run(main())
    return made


def test_calls_are_spread_evenly_and_the_first_is_made_at_once():
    assert call_times((0, "abcd", 8)) == [("a", 0), ("b", 2), ("c", 4), ("d", 6)]


def test_the_last_chunks_of_a_prompt_wait_for_no_earlier_ones():
    assert call_times((0, "abcd", 8), (3, "ef", 0)) == [("a", 0), ("b", 2), ("c", 3), ("d", 3), ("e", 3), ("f", 3)]


def test_a_new_spread_ends_the_earlier_one_even_if_it_is_empty():
    assert call_times((0, "ab", 8), (1, "cd", 10)) == [("a", 0), ("b", 1), ("c", 1), ("d", 6)]
    assert call_times((0, "ab", 8), (1, "", 10)) == [("a", 0), ("b", 1)]
