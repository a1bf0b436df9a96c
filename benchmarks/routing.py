"""Time one routing decision, PrefixIndex.match and RoutingPolicy.place, with many workers and a full index.

python benchmarks/routing.py [--workers 256] [--blocks 1000000]
"""

import argparse
import random
import statistics
import time
import tracemalloc

from llm_engine.spec.chain import TokenChain, short_digest
from router.dispatch.policy import Demand, RoutingPolicy, WorkerLoad
from router.dispatch.prefix_index import PrefixIndex
from router.settings import DispatchSettings

BLOCK_SIZE, PROMPT_TOKENS, PROMPTS, HOLDERS = 16, 2048, 200, 4


def fill_index(workers: list[WorkerLoad], prompts: list[list[int]], blocks: int, chance: random.Random) -> PrefixIndex:
    """Each prompt is on a few workers, to a random depth. All other blocks are on one worker each."""
    index = PrefixIndex(BLOCK_SIZE)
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
    parser.add_argument("--workers", type=int, default=256)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    arguments, chance = parser.parse_args(), random.Random(0)
    workers = [WorkerLoad("decode" if i % 2 else "prefill", 1 << i, 256, 8192) for i in range(arguments.workers)]
    for worker in workers:
        if worker.role == "decode":
            worker.requests = worker.streams = chance.randint(1, 64)
        else:
            worker.queued_tokens = chance.randrange(4096)
    prompts = [chance.choices(range(49152), k=PROMPT_TOKENS) for _ in range(PROMPTS)]
    tracemalloc.start()
    index = fill_index(workers, prompts, arguments.blocks, chance)
    size_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"{len(workers)} workers; {len(index):,} blocks in {size_bytes / 2**20:,.0f} MiB")

    policy, times_s = RoutingPolicy(DispatchSettings(), 256, BLOCK_SIZE), []
    for prompt in prompts:
        start = time.perf_counter()
        cached = index.match(TokenChain(prompt), PROMPT_TOKENS)  # a new chain, so the hashing is timed too
        placement = policy.place(workers, Demand(PROMPT_TOKENS, 1, PROMPT_TOKENS // BLOCK_SIZE + 1, cached, 0))
        times_s.append(time.perf_counter() - start)
        assert placement and len(cached) == HOLDERS
    median_ms, p99_ms = 1e3 * statistics.median(times_s), 1e3 * statistics.quantiles(times_s, n=100)[98]
    print(f"a prompt of {PROMPT_TOKENS} tokens: median {median_ms:.3f} ms, p99 {p99_ms:.3f} ms")


if __name__ == "__main__":
    main()
