"""With an int8 KV cache, a request gets the same bits on every route, and those of Transformers rounded alike."""

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_cluster import LocalCluster, random_prompt
from tests.support.rounding import TOLERANCE, RoundedModel

pytestmark = pytest.mark.slow
OPTIONS = {"device": "cpu", "dtype": "float32", "kv_cache_dtype": "int8"}
PROMPT = random_prompt(150)  # It ends within a block, which each of several samples must copy.
SAMPLING = {"max_tokens": 12, "n": 3, "temperature": 1.0, "seed": 7, "logprobs": 0}


def test_no_bit_depends_on_a_hand_off_the_chunks_or_a_prefix_hit():
    folder = tiny_checkpoint("gemma3_text")
    with LocalCluster(folder, prefill=0, disaggregate="never", **OPTIONS) as cluster:
        local = cluster.generate(PROMPT, **SAMPLING)
    with LocalCluster(folder, token_budget=27, threads=2, **OPTIONS) as cluster:
        handed, again = (cluster.generate(PROMPT, **SAMPLING) for _ in range(2))
    assert handed.route.transferred_tokens > 0 == handed.route.recomputed_tokens
    assert handed.tokens == again.tokens == local.tokens


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3_text", {"prefill_tp": 2, "decode_tp": 1}),
        ("llama", {"prefill_tp": 1, "decode_tp": 2, "attention_backend": "reference"}),
        ("gpt2", {}),
    ],
)
def test_a_hand_off_moves_int8_rows_and_equals_transformers_with_a_rounded_cache(family, options):
    folder = tiny_checkpoint(family)
    with LocalCluster(folder, token_budget=48, **OPTIONS, **options) as cluster:
        reply, layout = cluster.generate(PROMPT, max_tokens=12, logprobs=0, prompt_logprobs=0), cluster.config.layout
    tokens = sum((roi.end - roi.start) * len(layout.groups[roi.group].layers) for roi in layout.needed_rois(150))
    assert reply.route.transferred_bytes == tokens * layout.kv_heads * 2 * (layout.page.head_dim + 4)
    assert reply.route.recomputed_tokens == 0
    assert RoundedModel(cluster.config).reply_error(PROMPT, reply) < TOLERANCE
