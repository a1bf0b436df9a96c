"""The dense families that depart from Llama give Transformers' output, whatever their files and their route."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from llm_engine.backends.cpu import packing
from llm_engine.cache.layout import KVLayout, Roi
from llm_engine.cache.spec import KV
from llm_engine.config import EngineOptions
from llm_engine.core.loader import load_model
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning import compute, machine
from llm_engine.planning.adapters import import_adapter
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import StartError
from tests.support import reference
from tests.support.adapters import peft_adapter, peft_logprobs
from tests.support.checkpoints import tiny_checkpoint
from tests.support.dense_families import DENSE_FAMILIES, dense_checkpoint, multimodal
from tests.support.dense_gguf import write_dense_gguf
from tests.support.families import SEQUENCES, our_logprobs, plan, rounded_error, their_logprobs, worst_error
from tests.support.local_cluster import LocalCluster, random_prompt
from tests.support.quantized_checkpoints import gptq, write_quantized
from tests.support.rounding import TOLERANCE
from tests.support.stepping import Tables, model_logprobs

pytestmark = pytest.mark.slow
BACKENDS = ("cpu", "reference")
MISTRAL3 = {"model_type": "mistral3", "prefix": "language_model.model.", "head": "language_model.lm_head."}


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def error_from(original, folder, backend="reference", **options):
    return np.abs(our_logprobs(plan(folder, backend, **options)) - their_logprobs(original)).max()


@pytest.mark.parametrize(  # Gemma 4 12B has no kernel that the other two lack.
    ("name", "backend"), [(n, b) for n in DENSE_FAMILIES for b in BACKENDS if (n, b) != ("gemma4-12b", "cpu")]
)
def test_each_family_equals_transformers(name, backend):
    assert worst_error(dense_checkpoint(name), backend) < 2e-4


@pytest.mark.parametrize("name", ["olmo2", "ministral3", "gemma4-e2b", "gemma4-26b"])
def test_bits_depend_on_no_chunk_size_thread_count_or_other_wanted_row(name):
    config = plan(dense_checkpoint(name))
    np.testing.assert_array_equal(our_logprobs(config, chunk=1), our_logprobs(config, chunk=80, threads=2))
    batch = Tables(config, 3, 90).batch({1: range(24), 2: range(70)}, SEQUENCES)
    with closing(load_model(config, CoreShare(1))) as model:
        every = model.forward(batch).copy()
        some = model.forward(replace(batch, logit_rows=np.array([23, 30, 93], np.int32)))
    np.testing.assert_array_equal(some, every[[23, 30, 93]])


@pytest.mark.parametrize(
    ("name", "backend", "degrees"),
    [
        ("phi3", "reference", (2, 1)),
        ("olmo3", "cpu", (2, 1)),
        ("olmo2", "reference", (4, 1)),  # Two ranks hold each KV head, whose squares must count once.
        ("gemma4-e2b", "reference", (1, 4)),
        ("gemma4-26b", "reference", (2, 1)),
        ("gemma4-26b", "cpu", (1, 1)),
    ],
)
def test_kv_is_handed_over_between_tensor_parallel_degrees(name, backend, degrees):
    folder, prompt = dense_checkpoint(name), random_prompt(150)
    options = {"dtype": "float32", "attention_backend": backend, "token_budget": 48}
    with LocalCluster(folder, prefill_tp=degrees[0], decode_tp=degrees[1], **options) as cluster:
        reply = cluster.submit(prompt, 6, logprobs=0)
        route, layout = reply.result().route, cluster.config.layout
    expected = reference.logprobs(folder, prompt + reply.token_ids[:-1])[-6:]
    assert reply.token_ids == expected.argmax(-1).tolist()
    assert [token.logprob for token in reply.tokens[0]] == pytest.approx(expected.max(-1), abs=1e-3)
    assert (route.disaggregated, route.recomputed_tokens) == (True, 0)
    assert route.transferred_bytes >= sum(layout.roi_bytes(roi, layout.kv_heads) for roi in layout.needed_rois(150))


@pytest.mark.parametrize("name", DENSE_FAMILIES)
def test_a_gguf_file_equals_the_original(tmp_path, name):
    assert error_from(dense_checkpoint(name), write_dense_gguf(dense_checkpoint(name), tmp_path / "model.gguf")) < 1e-3


@pytest.mark.parametrize(
    ("name", "stated", "words"),
    [
        ("gemma4-e2b", {"feed_forward_length": [96, 96]}, "not those of 6 layers"),
        ("gemma4-e2b", {"attention.shared_kv_layers": 4}, "an order of window and full layers"),
        ("gemma4-26b", {"attention.head_count_kv": 4}, r"attn_k.weight has the shape \[64, 64\]"),
        ("phi4-mini", {"rope.dimension_count": 18}, "dimension_count cannot be 18"),
        ("granite", {"rope.scaling.finetuned": False}, "without a rotary embedding"),
    ],
)
def test_a_gguf_file_that_we_cannot_follow_is_refused(tmp_path, name, stated, words):
    with pytest.raises(StartError, match=words):
        plan(write_dense_gguf(dense_checkpoint(name), tmp_path / "model.gguf", **stated))


@pytest.mark.parametrize("name", DENSE_FAMILIES)
def test_int8_weights_equal_transformers_with_the_same_values(name):
    assert rounded_error(plan(dense_checkpoint(name), "reference", quantization="int8")) < TOLERANCE


@pytest.mark.parametrize("backend", BACKENDS)
def test_wide_heads_and_shared_kv_may_be_int8(backend):
    assert rounded_error(plan(dense_checkpoint("gemma4-e2b"), backend, kv_cache_dtype="int8")) < TOLERANCE


def test_the_table_of_layer_inputs_is_packed_in_bands(monkeypatch):
    monkeypatch.setattr(packing, "_BAND_PANELS", 5)
    assert worst_error(dense_checkpoint("gemma4-e2b", seed=1)) < 2e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stacked_matrix_of_phi3_may_be_quantised_with_reordered_columns(tmp_path, backend):
    quantized, exact = write_quantized(dense_checkpoint("phi3"), tmp_path, gptq(bits=8, desc_act=True))
    assert rounded_error(plan(quantized, backend), exact) < TOLERANCE


@pytest.mark.parametrize("name", ["phi3", "gemma4-e2b"])
def test_an_adapter_of_every_linear_layer_equals_peft(name):
    base = dense_checkpoint(name)
    config, adapter, tokens = plan(base, "reference"), peft_adapter(base), SEQUENCES[1]
    batch = Tables(config, 1, 24).batch({0: range(24)}, [tokens])
    batch = replace(batch, adapters=(import_adapter(config, "a", str(adapter), print).id,))
    with closing(load_model(config, CoreShare(1))) as model:
        ours = torch.tensor(model.forward(batch)).log_softmax(-1).numpy()
    np.testing.assert_allclose(ours, peft_logprobs(base, adapter, tokens), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("mistral", MISTRAL3),
        ("ministral3", MISTRAL3),
        ("gemma4-e2b", {"model_type": "gemma4", "prefix": "model.language_model."}),
        ("gemma4-12b", {"model_type": "gemma4_unified", "prefix": "model.language_model."}),
    ],
)
def test_a_multimodal_checkpoint_serves_its_text_model(tmp_path, name, layout):
    text = tiny_checkpoint(name) if name == "mistral" else dense_checkpoint(name)
    assert error_from(text, multimodal(text, tmp_path / "model", **layout)) < 2e-4


def test_ministral_3_in_fp8_keeps_its_values(tmp_path):
    def store(weight):
        scale = (weight.abs().max() / 448).bfloat16()
        codes = (weight / scale.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scale, "activation_scale": scale * 3}, codes.float() * scale

    stated = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False}
    quantized, exact = write_quantized(dense_checkpoint("ministral3"), tmp_path, (stated, store))
    folder = multimodal(quantized, tmp_path / "model", **MISTRAL3)
    assert plan(folder).quantization == "fp8"
    assert error_from(exact, folder) < 2e-4


@pytest.mark.parametrize("as_gguf", [False, True])
def test_a_context_past_the_original_takes_the_long_rotation_under_keys_of_its_own(tmp_path, as_gguf):
    source, tokens = dense_checkpoint("phi4-mini"), random_prompt(140)
    folder = write_dense_gguf(source, tmp_path / "model.gguf") if as_gguf else source
    short, long = plan(folder, "reference"), plan(folder, "reference", max_model_len=129 + 20)
    assert short.max_model_len == 128
    assert short.fingerprint == plan(folder, "reference", max_model_len=100).fingerprint != long.fingerprint
    with closing(load_model(long, CoreShare(1))) as model:
        [ours] = model_logprobs(model, long, [tokens], 50)
    np.testing.assert_allclose(ours, reference.logprobs(source, tokens), atol=1e-3)
    with pytest.raises(StartError, match="more than the 2,048 tokens"):
        plan(folder, max_model_len=2049)


def test_a_degree_that_would_cut_a_wide_head_is_refused():
    with pytest.raises(StartError, match=r"2 KV heads .* choose from 1, 2$"):
        plan(dense_checkpoint("gemma4-26b"), prefill_tp=4)


@pytest.mark.parametrize(("name", "backend"), [("gemma4-e2b", "reference"), ("olmo2", "triton")])
def test_on_a_gpu_only_gemma_4_leaves_the_fused_decoder(monkeypatch, name, backend):
    monkeypatch.setattr(machine, "find_gpus", lambda: [machine.Gpu("test", 9, 8 << 30, 8 << 30)])
    monkeypatch.setattr(compute, "_installed", lambda name: "3.6")
    config = plan_engine(EngineOptions(str(dense_checkpoint(name)), device="cuda"))
    assert config.backend == backend
    assert any("do not cover" in note for note in config.notes) == (backend == "reference")


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    ("windows", "fulls", "kv_heads", "spans", "padded"),
    [(12, 3, 1, 1, 0), (20, 4, 2, 1, 4), (25, 5, 8, 4, 2), (50, 10, 16, 4, 0), (40, 8, 8, 8, 0), (1, 1, 2, 1, 1)],
)
def test_every_group_of_wide_heads_fits_in_a_block(windows, fulls, kv_heads, spans, padded, int8):
    layout = KVLayout((KV(kv_heads, 256, 512),) * windows + (KV(kv_heads // spans, 512),) * fulls, "bfloat16", 16, int8)
    sizes = [layout.roi_bytes(Roi(group, 0, 16), kv_heads) for group in range(len(layout.groups))]
    assert max(sizes) <= layout.block_bytes
    row_bytes = (lambda dim: dim + 4) if int8 else (lambda dim: 2 * dim)
    expected = 2 * kv_heads * (windows * row_bytes(256) + fulls * row_bytes(512) / spans)
    assert sum(sizes) == 16 * layout.token_bytes == 16 * expected
    assert layout.padded_layers == padded
