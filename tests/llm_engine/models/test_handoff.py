"""Every kind of model against Transformers, with its KV passed from a prefill worker through a store to decode."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from llm_engine.backends.cpu.codegen import jit
from tests.support import reference
from tests.support.checkpoints import FAMILIES, TUNED_FAMILIES, WINDOW, hybrid_checkpoint, tiny_checkpoint
from tests.support.flash_double import install_flash_double
from tests.support.local_cluster import LocalCluster, random_prompt
from tests.support.variants import TUNED_VARIANTS

pytestmark = pytest.mark.slow
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
NEW_TOKENS = 6
BUDGET = 27  # divides neither a window nor a block
TEXT = (
    "A lighthouse keeper logs the weather at dawn: wind from the west, 14 knots, and fog lifting by seven. "
    "Then she trims the lamp, winds the clockwork, and rows ashore for bread, paraffin and the week's letters. "
) * 4


def handed_over(cluster, prompts):
    """The replies to prompts sent together, having checked that the KV of each one travelled."""
    streams = [
        cluster.submit(prompt, NEW_TOKENS, logprobs=0, prompt_logprobs=0, cache_salt=str(index))
        for index, prompt in enumerate(prompts)
    ]
    for prompt, stream in zip(prompts, streams, strict=True):
        route, layout = stream.result().route, cluster.config.layout
        assert (route.prefill_worker, route.decode_worker, route.recomputed_tokens) == ("prefill-0", "decode-0", 0)
        assert route.transferred_tokens > 0
        needed_bytes = sum(layout.roi_bytes(roi, layout.kv_heads) for roi in layout.needed_rois(len(prompt)))
        assert route.transferred_bytes == needed_bytes
    cluster.wait_until_at_rest()
    return streams


def compare(folder, prompt, reply):
    """Transformers' likeliest token at each place of the reply, and the error of each logprob, the prompt's too."""
    token_ids = prompt + reply.token_ids
    expected = reference.logprobs(folder, token_ids[:-1])
    ours = [token.logprob for token in [*reply.prompt_logprobs, *reply.tokens[0]]]
    errors = np.abs(expected[np.arange(len(expected)), token_ids[1:]] - ours)
    return expected[-NEW_TOKENS:].argmax(-1).tolist(), errors


def check_float32(cluster, prompts, tolerance):
    for prompt, reply in zip(prompts, handed_over(cluster, prompts), strict=True):
        greedy, errors = compare(cluster.config.folder, prompt, reply)
        assert reply.token_ids == greedy
        assert errors.max() < tolerance


def prompts_around_the_window():
    return [random_prompt(length) for length in (1, WINDOW - 1, WINDOW, WINDOW + 1, 3 * WINDOW, 150)]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(family):
    with LocalCluster(tiny_checkpoint(family), device="cpu", dtype="float32", token_budget=BUDGET) as cluster:
        assert (cluster.config.backend, cluster.config.decoder is not None) == ("cpu", family in TUNED_FAMILIES)
        check_float32(cluster, prompts_around_the_window(), 1e-4)


@pytest.mark.parametrize("variant", TUNED_VARIANTS)
def test_the_tuned_path_follows_the_config(variant):
    folder = tiny_checkpoint(**TUNED_VARIANTS[variant])
    with LocalCluster(folder, device="cpu", dtype="float32", token_budget=BUDGET) as cluster:
        check_float32(cluster, prompts_around_the_window(), 1e-4)


@pytest.mark.parametrize(
    "model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct", pytest.param(None, id="hybrid")]
)
def test_trained_models_match_transformers_on_real_text(model):
    with LocalCluster(model or hybrid_checkpoint(), device="cpu", dtype="float32", num_blocks=128) as cluster:
        token_ids = Tokenizer.from_file(f"{cluster.config.folder}/tokenizer.json").encode(TEXT).ids
        check_float32(cluster, [token_ids[:9], token_ids[: 70 if model else 195]], 1e-3)


@pytest.mark.parametrize("family", ["ministral", "gpt2"])
def test_no_request_compiles_a_kernel(family):
    jit._load.cache_clear()
    with LocalCluster(tiny_checkpoint(family), device="cpu", token_budget=BUDGET) as cluster:
        loaded = jit._load.cache_info().misses
        handed_over(cluster, prompts_around_the_window())
        cluster.generate(random_prompt(70), max_tokens=70, n=2)
        assert jit._load.cache_info().misses == loaded


def test_the_torch_pool_hands_over_too():
    options = {"device": "cpu", "attention_backend": "reference", "token_budget": BUDGET, "stores": ["file"]}
    with LocalCluster(tiny_checkpoint("ministral"), **options) as cluster:
        check_float32(cluster, prompts_around_the_window(), 1e-4)


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=ON_GPU) for each in ("llama", "ministral", "qwen2_moe", "gpt2")]
)
def test_workers_on_a_gpu_hand_over_with_no_fast_path_set_aside(family, caplog):
    options = {"device": "cuda", "token_budget": BUDGET, "num_blocks": 400, "stores": ["file"]}
    with LocalCluster(tiny_checkpoint(family), **options) as cluster:
        check_float32(cluster, prompts_around_the_window(), 1e-2)
    assert not [each for each in caplog.records if each.name.startswith("clusterctl") and each.levelname != "INFO"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
def test_flash_pages_hand_over_although_they_are_larger_than_a_chunk(device, monkeypatch):
    if device == "cpu":
        install_flash_double(monkeypatch)
    else:
        pytest.importorskip("flash_attn")
    folder = tiny_checkpoint("ministral", "float16")
    cluster = LocalCluster(folder, device="cpu", attention_backend="reference", token_budget=100, stores=["file"])
    layout = replace(cluster.config.layout, block_size=256)
    cluster.config = replace(cluster.config, device=device, backend="flash", layout=layout, num_blocks=64)
    prompts = [random_prompt(length) for length in (5, 100, 253, 256, 257, 340, 600)]
    with cluster:
        for prompt, reply in zip(prompts, handed_over(cluster, prompts), strict=True):
            assert compare(folder, prompt, reply)[1].max() < 0.1
