"""These tests follow `--quantization` from the search, through the cache and the plan, to a running engine."""

from hashlib import sha256

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, GGUFReader, quants
from safetensors.torch import load_file, save_file

from clusterctl import LLM
from llm_engine.checkpoint.quantization import quantize
from llm_engine.checkpoint.quantization.scale_search import column_importance, quantize_rows, sampled_rows
from llm_engine.checkpoint.weights import open_weights
from llm_engine.config import EngineOptions
from llm_engine.core.loader import quantize_model
from llm_engine.layers.parts import Linear
from llm_engine.parallel.sharding import shard_config
from llm_engine.planning import machine
from llm_engine.planning.download import _check_download_fits
from llm_engine.planning.plan import plan_engine
from llm_engine.planning.sizing import GIB, MIB, cpu_process_bytes
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import SMOLLM2, tiny_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.local_cluster import LocalCluster, random_prompt
from tests.support.rounding import TOLERANCE, RoundedModel
from tests.support.weight_formats import dequantize

BITS = [4, 5, 8]


def plan(model, workers=4, **options):
    return plan_engine(EngineOptions(str(model), device="cpu", **options), workers)


def matrices(config):
    weights, linears = open_weights(config), [each for each in config.graph.weights() if isinstance(each, Linear)]
    return {part: weights.matrix(part) for linear in linears for part in linear.parts}


def bell_shaped(*shape):
    """Sums of integers are the same on every host, which normal variates need not be."""
    return np.random.default_rng(0).integers(-999, 1000, (6, *shape)).sum(0).astype(np.float32) / 2**16


def rounded(weights, bits, importance=None):
    importance = np.ones(weights.shape[1], np.float32) if importance is None else importance
    return quantize_rows(weights, importance, quantize.recipe_format(bits))


@pytest.mark.parametrize(("bits", "peer"), [(4, "Q4_0"), (5, "Q5_0"), (8, "Q8_0")])
def test_the_search_loses_less_than_llama_cpps_rounding_in_fewer_bytes(bits, peer):
    weights, kind = bell_shaped(64, 1024), GGMLQuantizationType[peer]
    ours, theirs = rounded(weights, bits), quants.quantize(weights, kind)
    assert ours.format.row_bytes(1024) < theirs.shape[1]
    errors = [np.square(each - weights).mean() for each in (dequantize(ours), quants.dequantize(theirs, kind))]
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.parametrize("bits", BITS)
def test_odd_rows_stay_within_a_step(bits):
    weights = bell_shaped(7, 75)
    weights[0], weights[1], weights[2], weights[3, 70] = 0, 0.5, -np.abs(weights[2]), 40
    weights[4] *= 1e-20
    weights[5] *= 1e12
    with np.errstate(all="raise", under="ignore"):
        errors = np.abs(dequantize(rounded(weights, bits)) - weights)
    assert (errors.max(1) <= np.abs(weights).max(1) * 4 / 2**bits + 1e-28).all()


def test_a_column_of_small_weights_is_rounded_more_exactly():
    weights = bell_shaped(256, 64)
    weights[:, 5] /= 4
    importance = column_importance(weights, either_way=False)
    errors = np.square(dequantize(rounded(weights, 4, importance)) - weights).mean(0)
    assert errors[5] < 0.4 * errors.mean()


def test_this_version_of_the_quantizer_gives_these_codes_on_every_host():
    """KV keys name only the version. If this fails after a change to the search, raise `QUANTIZER_VERSION`."""
    weights, digest = bell_shaped(33, 200), sha256()
    for bits in BITS:
        importance = column_importance(weights[sampled_rows(33)], either_way=bits == 5)
        digest.update(dequantize(rounded(weights, bits, importance)).tobytes())
    assert (quantize.QUANTIZER_VERSION, digest.hexdigest()[:16]) == (1, "22b9f5199d5d00ff")


def test_the_cache_is_the_same_for_any_threads_and_spans_and_is_filled_once(tmp_path, monkeypatch):
    config, contents = plan(tiny_checkpoint(), quantization="int4"), []
    for threads, span_weights in ((1, 2**20), (3, 100)):
        monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path / str(threads)))
        monkeypatch.setattr("llm_engine.core.loader.usable_cores", lambda threads=threads: threads)
        monkeypatch.setattr(quantize, "_SPAN_WEIGHTS", span_weights)
        quantize_model(config, (lines := []).append)
        assert lines[0].endswith("to int4: 0%") and lines[-1].endswith("100%") and len(lines) > 5
        contents.append({path.name: path.read_bytes() for path in tmp_path.glob(f"{threads}/quantized/*")})
    assert contents[0] == contents[1] and len(contents[0]) == len(config.weight_formats)
    monkeypatch.setattr(quantize, "quantize_rows", None)
    quantize_model(config, pytest.fail)
    assert matrices(config)


@pytest.mark.parametrize("recipe", ["int8", "int4"])
def test_ranks_hold_parts_of_the_same_weights(recipe):
    config = plan(tiny_checkpoint("qwen2", intermediate_size=98), quantization=recipe, decode_tp=2)
    whole = {part.name: dequantize(matrix) for part, matrix in matrices(config).items()}
    for rank in range(2):
        for part, matrix in matrices(shard_config(config, rank, 2)).items():
            np.testing.assert_array_equal(dequantize(matrix), whole[part.name][np.ix_(part.outputs, part.inputs)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "recipe", "backend", "degrees"),
    [
        ("gemma3_text", "int4", "reference", (2, 1)),
        ("qwen2", "int8", "reference", (1, 1)),
        ("gemma3_text", "int4", "cpu", (1, 2)),
        ("llama", "int8", "cpu", (1, 1)),
    ],
)
def test_a_quantised_model_hands_off_and_matches_transformers(family, recipe, backend, degrees):
    folder, prompt = tiny_checkpoint(family, head_dim=16), random_prompt(70)
    options = {"quantization": recipe, "attention_backend": backend, "token_budget": 27, "device": "cpu"}
    with LocalCluster(folder, prefill_tp=degrees[0], decode_tp=degrees[1], **options) as cluster:
        reply = cluster.submit(prompt, 6, logprobs=0, prompt_logprobs=0).result()
    assert reply.route.transferred_tokens > 0 and reply.route.recomputed_tokens == 0
    assert RoundedModel(cluster.config).reply_error(prompt, reply) < TOLERANCE


def test_llm_shows_the_progress_of_its_first_start_only(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path))
    replies = []
    for first in (True, False):
        with LLM(tiny_checkpoint(), quantization="int8", device="cpu", attention_backend="reference") as llm:
            replies.append(llm.generate([5, 6, 7], max_tokens=4, temperature=0, progress=False)[0].token_ids)
        assert ("100%" in capsys.readouterr().err) == first
    assert replies[0] == replies[1]


def test_each_recipe_and_version_has_kv_of_its_own(monkeypatch):
    prints = [plan(tiny_checkpoint(), quantization=each).fingerprint for each in ("none", "int8", "int4")]
    monkeypatch.setattr("llm_engine.planning.plan.QUANTIZER_VERSION", 0)
    older = plan(tiny_checkpoint(), quantization="int4")
    assert len({*prints, older.fingerprint}) == 4
    with pytest.raises(StartError, match="one version of clusterctl"):
        open_weights(older)


@pytest.mark.slow
def test_a_model_that_does_not_fit_is_told_the_most_exact_flag_that_would_do(monkeypatch):
    roomy = plan(SMOLLM2, workers=1)
    process_bytes = cpu_process_bytes(roomy.path, 1, roomy.token_budget, roomy.vocab_size)

    def leave_for_weights(mib):
        monkeypatch.setattr(machine, "free_memory_bytes", lambda: process_bytes + mib * MIB)

    for mib, remedy in ((200, "--quantization int8 would"), (100, "--quantization int4 would"), (50, "smaller")):
        leave_for_weights(mib)
        with pytest.raises(StartError, match=f"does not fit in memory.*{remedy}"):
            plan(SMOLLM2, workers=1)
    leave_for_weights(100)
    assert 70e6 < plan(SMOLLM2, workers=1, quantization="int4").weight_bytes < 91.7e6  # llama.cpp's Q4_0 file


def test_a_download_is_refused_only_if_it_would_not_fit_as_asked(monkeypatch):
    def check(gib, asked, settings=()):
        _check_download_fits("model", gib * GIB, {"model_type": "llama"} | dict(settings), asked)

    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 10 * GIB)
    check(16, "int8")
    check(30, "int4")
    for *arguments, remedy in (
        (16, "none", "--quantization int8 would"),
        (30, "int8", "--quantization int4 would"),
        (60, "int4", "smaller model"),
        (16, "none", {"model_type": "gpt2"}, "smaller model"),
        (16, "int4", {"quantization_config": {"quant_method": "awq"}}, "smaller model"),
    ):
        with pytest.raises(StartError, match=remedy):
            check(*arguments)


def test_what_cannot_be_quantised_is_refused_by_name(own_checkpoint):
    with pytest.raises(StartError, match="--quantization must be one of none, int8, int4"):
        plan(tiny_checkpoint(), quantization="int3")
    with pytest.raises(StartError, match=r"--quantization int8 needs the tuned decoder, .* the family gpt2"):
        plan(tiny_checkpoint("gpt2"), quantization="int8")
    with pytest.raises(StartError, match=r"degree of 4 cannot split the quantised .*o_proj .* cut a group of 32"):
        plan(tiny_checkpoint(), quantization="int8", decode_tp=4)
    tensors = load_file(file := own_checkpoint() / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(StartError, match=r"layers\.1\.mlp\.up_proj .* holds NaN"):
        quantize_model(plan(file.parent, quantization="int4"), print)


def test_a_quantised_checkpoint_takes_only_the_flag_that_it_already_meets(tmp_path):
    file = write_gguf(tiny_checkpoint(), tmp_path / "model.gguf", "Q8_0")
    config = plan(file)
    assert (config.quantization, config.quantizer_version) == ("int8", None)
    assert config.weight_bytes == sum(tensor.n_bytes for tensor in GGUFReader(file).tensors)
    assert plan(file, quantization="int8").fingerprint == config.fingerprint
    with pytest.raises(StartError, match=r"already quantised \(int8\), and --quantization int4"):
        plan(file, quantization="int4")


def test_a_gguf_file_of_floats_is_quantised_like_its_checkpoint(tmp_path):
    models = tiny_checkpoint(), write_gguf(tiny_checkpoint(), tmp_path / "model.gguf")
    from_folder, from_file = (matrices(plan(model, quantization="int4")) for model in models)
    for part, matrix in from_folder.items():
        np.testing.assert_array_equal(dequantize(from_file[part]), dequantize(matrix))
