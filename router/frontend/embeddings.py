"""An embedding or a score is a request that ends with its prefill. This module runs one for each input of a call."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.text.embedding import Vector, longest_first_order
from llm_engine.text.reranking import Scored
from llm_engine.text.result import Usage
from router.frontend.generation import Generation
from router.route import Route


@dataclass(frozen=True)
class PooledAnswer:
    """What the answers to calls for embeddings and for reranking have in common."""

    id: str
    routes: list[Route]  # one for each input, in order
    usage: Usage
    adapter: str  # as in `EngineRequest`
    system_fingerprint: str


@dataclass(frozen=True)
class Embeddings(PooledAnswer):
    vectors: list[Vector]


@dataclass(frozen=True)
class Ranking(PooledAnswer):
    results: list[Scored]  # the best first


def inputs_at_once(config: EngineConfig, requests: Sequence[EngineRequest]) -> int:
    """Return how many of a call's inputs run at a time: enough to fill a step, and to have the next one waiting."""
    mean_tokens = fmean(len(request.prompt_token_ids) for request in requests)
    return min(config.max_num_seqs, max(16, int(2 * config.token_budget / mean_tokens)))


async def run_all(
    requests: Sequence[EngineRequest], submit: Callable[[EngineRequest], Generation], at_once: int
) -> list[Generation]:
    """Run the requests to their ends, `at_once` at a time. The first that fails cancels the rest, and raises.

    A call may hold more inputs than the queue, and other clients' requests take turns with them. If the queue is
    full, fewer run at once; the call is refused only when none of its requests is under way.
    """
    finished: dict[int, Generation] = {}
    pending = deque((place, requests[place]) for place in longest_first_order(requests))
    under_way = 0

    async def run_in_turn() -> None:
        nonlocal under_way
        while pending:
            place, request = pending.popleft()
            under_way += 1
            try:
                with submit(replace(request, call_backlog=len(pending))) as generation:
                    await anext(generation)
                finished[place] = generation
            except RequestError as error:
                if error.code != "overloaded" or under_way == 1:
                    raise
                pending.appendleft((place, request))
                return
            finally:
                under_way -= 1

    tasks = [asyncio.create_task(run_in_turn()) for _ in range(min(at_once, len(requests)))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return [finished[place] for place in range(len(requests))]
