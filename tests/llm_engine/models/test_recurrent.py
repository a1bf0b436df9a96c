"""Models with gated delta layers equal Transformers, and give the same bits however their state has travelled."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from llm_engine.cache.spec import SNAPSHOT_TOKENS
from llm_engine.checkpoint.weights import open_weights
from llm_engine.layers.parts import Matrix
from llm_engine.planning import machine
from llm_engine.spec.errors import StartError
from router.calls import PinPrefix
from tests.support import reference
from tests.support.families import our_logprobs, plan, their_logprobs, worst_error
from tests.support.local_cluster import LocalCluster, random_prompt
from tests.support.recurrent_families import RECURRENT_FAMILIES, check_tentative_tokens, recurrent_checkpoint, scores
from tests.support.weight_formats import dequantize

pytestmark = pytest.mark.slow
BACKENDS = ["cpu", "reference"]
DOCUMENT = random_prompt(2 * SNAPSHOT_TOKENS + 90)


def cluster_of(family="qwen3_5", **options):
    """The sizes are those of `plan`, so that both use the same compiled kernels."""
    return LocalCluster(recurrent_checkpoint(family), **{"device": "cpu", "num_blocks": 200} | options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", RECURRENT_FAMILIES)
def test_a_family_equals_transformers(family, backend):
    assert worst_error(recurrent_checkpoint(family), backend) < 1e-3


@pytest.mark.parametrize("options", [{}, {"quantization": "int8", "kv_cache_dtype": "int8"}], ids=["float32", "int8"])
def test_the_bits_do_not_depend_on_the_cuts_or_the_threads(options):
    config = plan(recurrent_checkpoint(), **options)
    whole = our_logprobs(config, chunk=90)
    assert np.corrcoef(whole.ravel(), their_logprobs(config.folder).ravel())[0, 1] > 0.95
    for chunk, threads in ((1, 1), (2, 2), (13, 3)):
        assert np.array_equal(our_logprobs(config, chunk, threads), whole)


@pytest.mark.parametrize("backend", BACKENDS)
def test_tentative_tokens_enter_the_state_only_as_far_as_they_are_accepted(backend):
    config = plan(recurrent_checkpoint(), backend)
    check_tentative_tokens(config, ends=(9, 9, 3, 9), tentative=(5, 5, 3, 0), accepted=(0, 3, 2, 0))


def test_hits_samples_drains_and_deaths_change_no_bit():
    asked = {"max_tokens": 300, "n": 2, "temperature": 1.0, "seed": 3, "logprobs": 0}
    with cluster_of(decode=2, num_blocks=400) as cluster:
        cold = cluster.generate(DOCUMENT, **asked)
        layout = cluster.config.layout
        assert cold.route.transferred_bytes == len(DOCUMENT) * layout.token_bytes + 2 * layout.state_head_bytes
        assert (cold.route.disaggregated, cold.route.cached_tokens, cold.route.recomputed_tokens) == (True, 0, 0)

        cluster.forget_on_workers()
        # The state after a prompt's last token is of no use to it, since that token's logits are needed.
        assert cluster.generate(DOCUMENT[: 2 * SNAPSHOT_TOKENS]).route.cached_tokens == SNAPSHOT_TOKENS
        assert cluster.call(cluster.frontend.call(PinPrefix(DOCUMENT[:-1]))) == 2 * SNAPSHOT_TOKENS

        cluster.forget_on_workers()
        stream = cluster.submit(DOCUMENT, **asked).wait_for(5)
        cluster.call(cluster.dispatcher.drain(stream.route.decode_worker))
        assert scores(stream.result()) == scores(cold)
        assert (stream.route.cached_tokens, stream.route.recomputed_tokens) == (2 * SNAPSHOT_TOKENS, 0)

        stream = cluster.submit(DOCUMENT, **asked).wait_for(5)
        cluster.kill(stream.route.decode_worker)
        assert scores(stream.result()) == scores(cold)
        assert stream.route.recomputed_tokens < SNAPSHOT_TOKENS
        cluster.wait_until_at_rest()


@pytest.mark.parametrize(
    ("family", "backend", "degrees"),
    [("qwen3_5", "cpu", (1, 2)), ("qwen3_5", "reference", (2, 1)), ("qwen3_next", "reference", (1, 2))],
)
def test_a_state_passes_between_degrees_of_tensor_parallelism(family, backend, degrees):
    prompt, options = DOCUMENT[:140], {"prefill_tp": degrees[0], "decode_tp": degrees[1], "speculate": "ngram"}
    with cluster_of(family, attention_backend=backend, **options) as cluster:
        cluster.generate(prompt, 40)
        reply = cluster.generate(prompt, 40, logprobs=0)  # The first answer gives it drafts.
    assert reply.route.accepted_tokens > 0
    expected = reference.logprobs(recurrent_checkpoint(family), prompt + reply.token_ids[:-1])[-40:]
    assert (reply.route.disaggregated, reply.route.recomputed_tokens) == (True, 0)
    assert [token.logprob for token in reply.tokens[0]] == pytest.approx(expected.max(-1), abs=1e-3)


def test_on_a_gpu_the_fused_decoder_steps_aside_by_name(monkeypatch):
    monkeypatch.setattr(machine, "find_gpus", lambda: [machine.Gpu("test", 9, 8 << 30, 8 << 30)])
    config = plan(recurrent_checkpoint(), None, device="cuda")
    assert config.backend == "reference"
    assert any("do not cover gated delta layers" in note for note in config.notes)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_torch_decoder_equals_transformers_on_a_gpu():
    assert worst_error(recurrent_checkpoint(), "reference", device="cuda") < 1e-3


def test_more_ranks_than_kv_heads_are_refused():
    with pytest.raises(StartError, match=r"cannot split the recurrent state .* choose from 1, 2$"):
        plan(recurrent_checkpoint(), prefill_tp=4)


def test_quantised_weights_equal_transformers_with_the_same_values(tmp_path):
    source = recurrent_checkpoint()
    config, tensors = plan(source, "reference", quantization="int4"), load_file(source / "model.safetensors")
    weights = open_weights(config)
    for name in config.weight_formats:
        stored = f"{config.decoder.weight_prefix * (name != 'lm_head')}{name}.weight"
        tensors[stored] = dequantize(weights.matrix(Matrix(name, *map(range, tensors[stored].shape))))
    save_file(tensors, shutil.copytree(source, tmp_path / "rounded") / "model.safetensors", {"format": "pt"})
    kinds = {name.rpartition(".")[2] for name in config.weight_formats if ".linear_attn." in name}
    assert kinds == {"in_proj_qkv", "in_proj_z", "out_proj"}
    assert np.abs(our_logprobs(config) - their_logprobs(tmp_path / "rounded")).max() < 1e-3
