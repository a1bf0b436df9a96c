"""Time one routing decision, PrefixIndex.match and RoutingPolicy.place, with many workers and a full index.

python benchmarks/routing.py [--workers 512] [--blocks 1000000]
"""

import argparse
import random
import statistics
import time

import psutil

from cluster.process.garbage_collection import calm_collector
from llm_engine.spec.chain import TokenChain, short_digest
from llm_engine.spec.objectives import Objectives
from llm_engine.spec.precedence import Precedence
from router.dispatch.placement.forecast import Demand
from router.dispatch.placement.load import QueuedPrompt, Streams, WorkerLoad
from router.dispatch.placement.policy import Placement, RoutingPolicy
from router.dispatch.prefix_index import PrefixIndex
from router.settings import DispatchSettings

BLOCK_SIZE, PROMPT_TOKENS, PROMPTS, HOLDERS = 16, 2048, 1000, 4
SYSTEM_TOKENS = 512
OBJECTIVES = Objectives(ttft_s=10.0, itl_s=0.1)


def fill_index(workers: list[WorkerLoad], prompts: list[list[int]], blocks: int, chance: random.Random) -> PrefixIndex:
    """The system prompt is on every worker, each prompt on a few to a random depth, and any other block on one."""
    index, system = PrefixIndex(BLOCK_SIZE), TokenChain(prompts[0][:SYSTEM_TOKENS])
    for worker in workers:
        index.update(
            worker.bit, [short_digest(system.digest(n + BLOCK_SIZE)) for n in range(0, SYSTEM_TOKENS, BLOCK_SIZE)], ()
        )
    for prompt in prompts:
        chain = TokenChain(prompt)
        digests = [short_digest(chain.digest(end)) for end in range(BLOCK_SIZE, PROMPT_TOKENS + 1, BLOCK_SIZE)]
        for worker in chance.sample(workers, HOLDERS):
            index.update(worker.bit, digests[: chance.randint(1, len(digests))], ())
    each = -(-(blocks - len(index)) // len(workers))
    for worker in workers:
        index.update(worker.bit, (chance.getrandbits(56) for _ in range(each)), ())
    return index


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=512)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    arguments, chance = parser.parse_args(), random.Random(0)
    workers = [WorkerLoad("decode" if i % 2 else "prefill", 1 << i, 256, 8192) for i in range(arguments.workers)]
    for worker in workers:
        for owner in range(chance.randint(16, 64) if worker.role == "decode" else 0):
            worker.set_streams(owner, Streams(1, 1000, 0.09, 10 * chance.random(), starts_s=0.0))
        for owner in range(chance.randint(1, 4)):
            worker.set_prompt(owner, QueuedPrompt(0, chance.randint(1, PROMPT_TOKENS), Precedence(due_s=9), True))
        worker.requests = worker.rows + len(worker.prompts)
    system = chance.choices(range(49152), k=SYSTEM_TOKENS)
    prompts = [system + chance.choices(range(49152), k=PROMPT_TOKENS - SYSTEM_TOKENS) for _ in range(PROMPTS)]
    resident_bytes = psutil.Process().memory_info().rss
    index = fill_index(workers, prompts, arguments.blocks, chance)
    size_bytes = psutil.Process().memory_info().rss - resident_bytes
    print(f"{len(workers)} workers; {len(index):,} blocks in {size_bytes / 2**20:,.0f} MiB")

    policy, times_s = RoutingPolicy(DispatchSettings(objectives=OBJECTIVES), 256, BLOCK_SIZE), []
    calm_collector()  # as the routing process does
    for prompt in prompts:
        start = time.perf_counter()
        cached = index.match(TokenChain(prompt), PROMPT_TOKENS)  # a new chain, so the hashing is timed too
        demand = Demand(PROMPT_TOKENS, 1, PROMPT_TOKENS // BLOCK_SIZE + 1, cached, precedence=Precedence(due_s=10))
        placement = policy.place(workers, demand, now_s=0.0)
        times_s.append(time.perf_counter() - start)
        assert isinstance(placement, Placement) and len(cached) == len(workers)
    median_ms, p99_ms = 1e3 * statistics.median(times_s), 1e3 * statistics.quantiles(times_s, n=100)[98]
    print(f"a prompt of {PROMPT_TOKENS} tokens: median {median_ms:.3f} ms, p99 {p99_ms:.3f} ms")


if __name__ == "__main__":
    main()
