"""Measure what recurrent state saves on 8,000-token prompts, with three gated delta layers to one of full attention.

The model has the shape of Qwen3.5-0.8B and random weights. It is compared with the same model in which every layer
has full attention. Run it as `python -m benchmarks.recurrent`; `--layers 4` makes it short, and changes no ratio.
"""

import argparse
import logging
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from llm_engine.cache.layout import KVLayout
from llm_engine.config import EngineConfig
from llm_engine.core.scheduler import Scheduler
from llm_engine.spec.chain import TokenChain
from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_cluster import LocalCluster, random_prompt
from tests.support.stores import running_store

DOCUMENT_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 7970, 30, 32
PROMPT_TOKENS = DOCUMENT_TOKENS + QUESTION_TOKENS
POOL_BYTES, STORE_BYTES = 16 << 30, 1 << 30  # The pool is only counted, and never allocated.
SHAPE = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "tie_word_embeddings": True,
}


def save_model(folder: Path, layers: int) -> None:
    layer_types = (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4)
    config = AutoConfig.for_model("qwen3_5_text", num_hidden_layers=layers, layer_types=layer_types, **SHAPE)
    torch.manual_seed(0)
    disable_progress_bar()
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for path in tiny_checkpoint().glob("tokenizer*"):
        shutil.copy(path, folder)


def requests_in_pool(config: EngineConfig, layout: KVLayout) -> int:
    """Count the prompts for which the scheduler reserves blocks, in a pool of `POOL_BYTES`."""
    scheduler, requests = Scheduler(replace(config, layout=layout, num_blocks=POOL_BYTES // layout.block_bytes)), 0
    while scheduler.reserve(TokenChain([requests] * PROMPT_TOKENS), PROMPT_TOKENS, imminent=False):
        requests += 1
    return requests


def ask(cluster: LocalCluster, question: int, what: str) -> None:
    start = time.perf_counter()
    stream = cluster.submit(random_prompt(DOCUMENT_TOKENS) + random_prompt(QUESTION_TOKENS, question), ANSWER_TOKENS)
    stream.wait_for(1)
    first_token_s = time.perf_counter() - start
    route = stream.result().route
    assert route.disaggregated
    assert route.recomputed_tokens == 0, "the hand-off failed"
    target = " (target: at most 512)" if question else ""
    computed = DOCUMENT_TOKENS - route.cached_tokens
    print(f"{what}: {computed:,} tokens of the document computed{target}; first token after {first_token_s:.2f} s")
    cluster.wait_until_at_rest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=24, choices=range(4, 25, 4))
    layers = parser.parse_args().layers
    with tempfile.TemporaryDirectory() as folder, running_store("vineyard", STORE_BYTES, owned=True) as store:
        save_model(Path(folder), layers)
        with LocalCluster(folder, stores=[store.spec], threads=None, num_blocks=2500, max_model_len=8192) as cluster:
            config = cluster.config
            hybrid = requests_in_pool(config, config.layout)
            full = requests_in_pool(config, replace(config.layout, caches=(config.layout.page,) * layers))
            print(f"Requests in one pool: {hybrid} against {full}, or {hybrid / full:.2f} x (target: at least 3 x)")
            ask(cluster, 0, "The first question")
            ask(cluster, 1, "A second question, from the worker's cache")
            logging.disable(logging.WARNING)  # The router would report the workers that are replaced here as lost.
            cluster.forget_on_workers()
            ask(cluster, 2, "A third question, from the store")


if __name__ == "__main__":
    main()
