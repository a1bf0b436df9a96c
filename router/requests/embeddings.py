"""An embedding is a request that ends with its prefill. This module runs one for each input of a call."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llm_engine.frontend.embedding import Vector
from llm_engine.frontend.result import Usage
from llm_engine.spec.request import EngineRequest
from router.requests.generation import Generation, Route


@dataclass(frozen=True)
class Embeddings:
    """This is the answer to one call: a vector and a route for each input."""

    id: str
    vectors: list[Vector]
    routes: list[Route]
    usage: Usage


async def run_all(
    requests: Sequence[EngineRequest], submit: Callable[[EngineRequest], Generation], at_once: int
) -> list[Generation]:
    """Run the requests to their ends, `at_once` at a time. The first that fails cancels the rest, and raises.

    A call may hold more inputs than the queue, and other clients' requests take turns with them.
    """
    finished: dict[int, Generation] = {}
    pending = enumerate(requests)

    async def run_in_turn() -> None:
        for place, request in pending:
            with submit(request) as generation:
                await anext(generation)
            finished[place] = generation

    tasks = [asyncio.create_task(run_in_turn()) for _ in range(min(at_once, len(requests)))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return [finished[place] for place in range(len(requests))]
