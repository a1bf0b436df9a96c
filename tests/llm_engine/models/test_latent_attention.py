"""The families with latent attention equal Transformers, with every other feature and however their cache travels."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import Mistral4ForCausalLM

from clusterctl import LLM
from llm_engine.checkpoint.files import open_checkpoint
from llm_engine.checkpoint.weights import open_weights
from llm_engine.core.loader import load_model
from llm_engine.layers.latent_attention.spec import expansions
from llm_engine.layers.parts import Matrix
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning import machine
from llm_engine.planning.adapters import import_adapter
from llm_engine.spec.errors import StartError, WeightsError
from llm_engine.speculation.policy import DraftModelCost, StepCost
from llm_engine.updates.decoder_names import DecoderNames
from llm_engine.updates.matching import match_weights
from tests.support import reference
from tests.support.adapters import peft_adapter, peft_logprobs
from tests.support.dense_families import multimodal
from tests.support.families import SEQUENCES, our_logprobs, plan, their_logprobs, worst_error
from tests.support.latent_families import (
    LATENT_FAMILIES,
    MISTRAL4,
    LatentRoundedModel,
    edited,
    latent_checkpoint,
    mistral4_checkpoint,
)
from tests.support.local_cluster import LocalCluster, random_prompt
from tests.support.quantized_checkpoints import block_fp8, compressed, write_quantized
from tests.support.recurrent_families import scores
from tests.support.rounding import TOLERANCE
from tests.support.stepping import Tables, model_logprobs
from tests.support.vision_models import VISION_FAMILIES, picture, reference_greedy, user_turn, vision_checkpoint
from tests.support.weight_formats import dequantize

pytestmark = pytest.mark.slow
BACKENDS = ["cpu", "reference"]
EXPANSION = "model.layers.0.self_attn.kv_b_proj.weight"
DOCUMENT = random_prompt(150)


def dense(**changes):
    """Without experts, no rounding can change a token's route."""
    return latent_checkpoint(first_k_dense_replace=2, **changes)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", LATENT_FAMILIES)
def test_each_family_equals_transformers(family, backend):
    folder = latent_checkpoint(family)
    assert EXPANSION in load_file(folder / "model.safetensors")
    assert worst_error(folder, backend) < 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
def test_biases_and_a_rotation_that_is_not_interleaved_are_followed(backend):
    assert worst_error(dense(attention_bias=True, rope_interleave=False), backend) < 1e-3


def test_mistral_small_4_equals_transformers_alone_and_as_published_in_fp8_beside_its_vision_tower(tmp_path):
    stored = {}

    def round_to_fp8(tensors):
        """Each matrix has one scale, and so has each expert in a stack."""
        for name in [name for name in tensors if "_proj" in name]:
            weight, stacked = tensors[name], ".experts." in name
            scale = weight.abs().amax((-2, -1), keepdim=stacked) / 400
            codes, module = (weight / scale).to(torch.float8_e4m3fn), name + "_" if stacked else name[: -len("weight")]
            stored.update({name: codes, f"{name}_scale_inv": scale, f"{module}activation_scale": scale.squeeze() * 2})
            tensors[name] = codes.float() * scale
        return tensors

    alone = edited(mistral4_checkpoint(tmp_path / "floats"), tmp_path / "exact", round_to_fp8)
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    in_fp8 = edited(alone, tmp_path / "fp8", lambda tensors: tensors | stored, quantization_config=scheme)
    published = multimodal(in_fp8, tmp_path / "whole", "mistral3", "language_model.model.", "language_model.lm_head.")
    model = Mistral4ForCausalLM.from_pretrained(alone, attn_implementation="eager").requires_grad_(False)
    expected = torch.cat([model(torch.tensor([each])).logits[0].log_softmax(-1) for each in SEQUENCES]).numpy()
    assert "layers.1.self_attn.heads.2.k_b_proj" in plan(published).weight_formats
    for folder, backend in ((alone, "reference"), (published, "cpu")):
        assert np.abs(our_logprobs(plan(folder, backend)) - expected).max() < 1e-3


def test_mistral_small_4_answers_about_an_image_as_transformers_does(monkeypatch):
    family = VISION_FAMILIES["mistral3"]
    monkeypatch.setitem(
        VISION_FAMILIES, "mistral3-4", family | {"config": family["config"] | {"text_config": MISTRAL4}}
    )
    folder, chats = vision_checkpoint("mistral3-4"), [[user_turn(picture(seed=seed))] for seed in (0, 1)]
    with LLM(folder, dtype="float32", num_blocks=200, speculate="off") as llm:
        first, second = llm.chat(chats, max_tokens=6, temperature=0, ignore_eos=True, progress=False)
    assert [first.token_ids, second.token_ids] == [reference_greedy(folder, chat, 6) for chat in chats]
    assert first.token_ids != second.token_ids


def test_kimi_k2_needs_no_remote_code_and_layers_that_predict_further_tokens_are_left_out(tmp_path):
    def with_next_layer(tensors):
        last = {name: each for name, each in tensors.items() if ".layers.1." in name}
        more = {name.replace(".layers.1.", ".layers.2."): -each for name, each in last.items()}
        names = ("embed_tokens", "shared_head.head", "eh_proj")
        return tensors | more | {f"model.layers.2.{name}.weight": torch.ones(384, 64) for name in names}

    code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    kimi = edited(latent_checkpoint(), tmp_path / "k2", with_next_layer, model_type="kimi_k2", auto_map=code)
    seeing = multimodal(kimi, tmp_path / "k25", "kimi_k25", "language_model.model.", "language_model.lm_head.")
    expected = our_logprobs(plan(latent_checkpoint()))
    assert np.array_equal(our_logprobs(plan(kimi)), expected)
    assert np.array_equal(our_logprobs(plan(seeing)), expected)


@pytest.mark.parametrize(
    ("scheme", "keys_stay_quantized"),
    [
        (block_fp8([128, 32]), True),  # A block of scales covers the rows of two heads.
        (compressed("float-quantized", type="float", strategy="channel"), False),
    ],
    ids=["blocks", "rows"],
)
def test_fp8_checkpoints_keep_their_exact_values(scheme, keys_stay_quantized, tmp_path):
    quantized, exact = write_quantized(dense(), tmp_path, scheme)
    for backend in BACKENDS:
        config = plan(quantized, backend)
        assert "layers.0.self_attn.heads.3.v_b_proj" in config.weight_formats
        assert ("layers.0.self_attn.heads.3.k_b_proj" in config.weight_formats) == keys_stay_quantized
        assert np.abs(our_logprobs(config) - their_logprobs(exact)).max() < 1e-3


def test_int4_weights_equal_transformers_with_the_same_values(tmp_path):
    config = plan(dense(), "reference", quantization="int4")
    weights, shapes = open_weights(config), config.graph.shapes()
    held = {
        name: torch.from_numpy(dequantize(weights.matrix(Matrix(name, *map(range, shapes[name])))))
        for name in config.weight_formats
    }
    for name, (_, views) in expansions(config.graph.operations).items():
        held[name] = torch.cat([held.pop(part).T if "k_b" in part else held.pop(part) for part in views])
    named = {f"{name if name == 'lm_head' else f'model.{name}'}.weight": each for name, each in held.items()}
    expected = their_logprobs(edited(dense(), tmp_path / "held", lambda tensors: tensors | named))
    assert np.abs(our_logprobs(config) - expected).max() < 1e-3

    # The tuned path also rounds the inputs of its products to 8 bits, in a form that Transformers does not compute.
    tuned = plan(dense(), quantization="int4")
    ours = our_logprobs(tuned)
    assert np.abs(ours - expected).mean() < 0.15 * np.abs(their_logprobs(dense()) - expected).mean()
    assert np.array_equal(our_logprobs(tuned, chunk=1, threads=2), ours)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_adapter_on_every_matrix_equals_peft_and_leaves_other_sequences_alone(backend):
    folder = latent_checkpoint()
    config, adapter = plan(folder, backend), peft_adapter(folder)
    assert any("kv_b_proj" in name for name in load_file(adapter / "adapter_model.safetensors"))
    adapter_id = import_adapter(config, "a", str(adapter), print).id
    batch = Tables(config, 2, 24).batch({0: range(7), 1: range(24)}, SEQUENCES)
    wanted = [6, 11, 30]
    with closing(load_model(config, CoreShare(1))) as model:
        logits = model.forward(replace(batch, adapters=("", adapter_id), logit_rows=np.array(wanted, np.int32)))
    pieces = peft_logprobs(folder, None, SEQUENCES[0]), peft_logprobs(folder, adapter, SEQUENCES[1])
    assert np.abs(torch.tensor(logits).log_softmax(-1).numpy() - np.concatenate(pieces)[wanted]).max() < 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
def test_new_weights_give_the_bits_of_a_fresh_start(backend):
    config, newer = plan(latent_checkpoint(), backend), latent_checkpoint(seed=1)
    names = DecoderNames(config, open_checkpoint("old", latent_checkpoint()))
    with closing(load_model(config, CoreShare(1))) as model:
        model.write_weights(match_weights(names, load_file(newer / "model.safetensors"), is_checkpoint=True))
        updated = np.concatenate(model_logprobs(model, config, SEQUENCES, 13))
    assert np.array_equal(updated, our_logprobs(plan(newer, backend)))
    with pytest.raises(WeightsError, match=r"kv_b_proj.weight has the shape \[300, 64\], but the model's has \[256"):
        match_weights(names, {EXPANSION: torch.zeros(300, 64)}, is_checkpoint=False)


def test_a_hand_off_a_hit_from_the_store_a_drain_and_speculation_change_no_bit(monkeypatch):
    monkeypatch.setattr(DraftModelCost, "prices", lambda self, cost, rows: (0.05, 0.05))
    monkeypatch.setattr(StepCost, "growth", lambda self, rows: 1.001)  # So drafting pays on any machine.
    asked = {"max_tokens": 300, "n": 2, "temperature": 1.0, "seed": 3, "logprobs": 0}
    options = {"device": "cpu", "num_blocks": 200}
    with LocalCluster(latent_checkpoint(), prefill=0, disaggregate="never", **options) as cluster:
        local = cluster.generate(DOCUMENT, **asked)
    with LocalCluster(latent_checkpoint(), decode=2, speculate=str(latent_checkpoint()), **options) as cluster:
        cold = cluster.generate(DOCUMENT, **asked)
        assert (cold.route.cached_tokens, cold.route.recomputed_tokens) == (0, 0)
        assert cold.route.drafted_tokens > 0
        assert cold.route.transferred_bytes == len(DOCUMENT) * 2 * (64 + 16) * 4

        cluster.forget_on_workers()
        stream = cluster.submit(DOCUMENT, **asked).wait_for(5)
        cluster.call(cluster.dispatcher.drain(stream.route.decode_worker))
        assert scores(stream.result()) == scores(cold) == scores(local)
        assert (stream.route.cached_tokens, stream.route.recomputed_tokens) == (128, 0)
        cluster.wait_until_at_rest()


@pytest.mark.parametrize(("backend", "degrees"), [("cpu", (1, 2)), ("reference", (4, 2))])
def test_the_latents_pass_once_between_degrees_of_tensor_parallelism(backend, degrees):
    options = {"attention_backend": backend, "prefill_tp": degrees[0], "decode_tp": degrees[1]}
    with LocalCluster(dense(), device="cpu", num_blocks=200, **options) as cluster:
        reply = cluster.generate(DOCUMENT, 20, logprobs=0)
    assert (reply.route.transferred_tokens, reply.route.recomputed_tokens) == (len(DOCUMENT), 0)
    assert cluster.config.kv_shards == 1
    expected = reference.logprobs(dense(), DOCUMENT + reply.token_ids[:-1])[-20:]
    assert [token.logprob for token in reply.tokens[0]] == pytest.approx(expected.max(-1), abs=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_int8_latents_are_handed_off_and_equal_transformers_with_a_rounded_cache(backend):
    options = {"attention_backend": backend, "kv_cache_dtype": "int8", "num_blocks": 200}
    with LocalCluster(dense(), device="cpu", **options) as cluster:
        reply = cluster.generate(DOCUMENT, max_tokens=12, logprobs=0, prompt_logprobs=0)
    assert (reply.route.transferred_bytes, reply.route.recomputed_tokens) == (len(DOCUMENT) * 2 * (64 + 16 + 8), 0)
    assert LatentRoundedModel(cluster.config).reply_error(DOCUMENT, reply) < TOLERANCE


@pytest.mark.parametrize(
    "change",
    [{"rope_interleave": False}, {"rope_parameters": MISTRAL4["rope_parameters"] | {"llama_4_scaling_beta": 0.2}}],
)
def test_a_setting_that_changes_the_latents_changes_the_fingerprint(change, tmp_path):
    folder = mistral4_checkpoint(tmp_path / "usual")
    usual, changed = plan(folder), plan(edited(folder, tmp_path / "changed", **change))
    assert usual.weights_id == changed.weights_id
    assert usual.fingerprint != changed.fingerprint


def test_on_a_gpu_it_runs_in_plain_torch_and_says_why(monkeypatch):
    monkeypatch.setattr(machine, "find_gpus", lambda: [machine.Gpu("test", 9, 8 << 30, 8 << 30)])
    config = plan(dense(), None, device="cuda")
    assert config.backend == "reference"
    assert any("do not cover latent attention" in note for note in config.notes)


def test_what_does_not_fit_is_refused_by_the_names_that_the_user_knows(tmp_path):
    with pytest.raises(StartError, match=r"cannot split the 4 attention heads of .*; choose from 1, 2, 4"):
        plan(dense(), prefill_tp=3)
    with pytest.raises(StartError, match=rf"{EXPANSION} of the shape \[256, 64\], which its config.json does not"):
        plan(edited(dense(), tmp_path / "other", v_head_dim=16))
    with pytest.raises(
        StartError, match="only the tuned decoder supports, and that does not cover the activation relu"
    ):
        plan(edited(dense(), tmp_path / "relu", hidden_act="relu"))
    without = edited(
        dense(), tmp_path / "without", lambda tensors: {n: t for n, t in tensors.items() if n != EXPANSION}
    )
    with pytest.raises(StartError, match=f"is incomplete: it has no tensor {EXPANSION}"):
        plan(without)
