"""Measure what the hybrid allocator saves on 4,096-token prompts, with five window layers (W = 128) to one full.

Run it as `python -m benchmarks.hybrid`.
"""

import json

from llm_engine.config import DEFAULT_MODEL
from llm_engine.core.scheduler import Scheduler
from llm_engine.spec.chain import TokenChain
from tests.support.checkpoints import hybrid_checkpoint
from tests.support.local_cluster import LocalCluster, random_prompt

PROMPT_TOKENS, POOL_BLOCKS = 4096, 5825  # 2 GiB, in blocks of all 30 layers


def measure(model: object, groups: int) -> dict[str, int]:
    with LocalCluster(model, num_blocks=POOL_BLOCKS * groups, threads=None) as cluster:
        route = cluster.generate(random_prompt(PROMPT_TOKENS)).route
    assert route.recomputed_tokens == 0
    pool, requests = Scheduler(cluster.config), 0
    while pool.reserve(TokenChain([requests] * PROMPT_TOKENS), PROMPT_TOKENS, imminent=False):
        requests += 1
    return {"requests_in_pool": requests, "loaded_bytes": route.transferred_bytes}


if __name__ == "__main__":
    print(json.dumps({"hybrid": measure(hybrid_checkpoint(), groups=6), "all_full": measure(DEFAULT_MODEL, groups=1)}))
