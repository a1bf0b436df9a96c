"""After `update_weights`, an `LLM` equals a new one on a checkpoint with those weights."""

import gc
import json
import shutil
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from clusterctl import LLM, UsageError
from llm_engine.cache.spec import SNAPSHOT_TOKENS
from llm_engine.disk_cache import cache_folder
from tests.support.adapters import peft_adapter
from tests.support.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.dense_families import dense_checkpoint
from tests.support.embedding_models import embedding_checkpoint, sentence_transformer
from tests.support.encoders import (
    DOCUMENTS,
    QUERY,
    classifier_reranker,
    cross_encoder_checkpoint,
    encoder_checkpoint,
    logit_reranker,
)
from tests.support.gguf_files import write_gguf
from tests.support.mamba_families import mamba_checkpoint
from tests.support.quantized_checkpoints import gptq, write_quantized
from tests.support.recurrent_families import recurrent_checkpoint
from tests.support.variants import TUNED_VARIANTS

PROMPTS = [np.random.default_rng(length).integers(3, VOCAB_SIZE, length).tolist() for length in (5, 40)]
LFM2 = {"num_hidden_layers": 4, "full_attn_idxs": [2], "block_ff_dim": 140, "block_multiple_of": 32}
MODELS = {
    "llama": tiny_checkpoint,
    "biases": lambda: tiny_checkpoint(**TUNED_VARIANTS["biases-shards-float16"]),
    "odd-tied": lambda: tiny_checkpoint(**TUNED_VARIANTS["odd-sizes-tied-bfloat16"]),
    "gemma3": lambda: tiny_checkpoint("gemma3"),
    "phi3": lambda: dense_checkpoint("phi3"),
    "granite": lambda: dense_checkpoint("granite"),
    "gemma4-e2b": lambda: dense_checkpoint("gemma4-e2b"),
    "gemma4-26b": lambda: dense_checkpoint("gemma4-26b"),
    "qwen2_moe": lambda: tiny_checkpoint("qwen2_moe"),
    "mixtral": lambda: tiny_checkpoint("mixtral"),
    "gpt_oss": lambda: tiny_checkpoint("gpt_oss"),
    "qwen3_5": recurrent_checkpoint,
    "lfm2": lambda: tiny_checkpoint("lfm2", num_key_value_heads=2, **LFM2),
    "granite_hybrid_moe": lambda: mamba_checkpoint("granite_hybrid_moe"),
    "nemotron_h_moe": lambda: mamba_checkpoint("nemotron_h_moe"),
    "gpt2": lambda: tiny_checkpoint("gpt2"),
    "fallback-moe": lambda: tiny_checkpoint("qwen2_moe", hidden_act="gelu"),
}
UP = "model.layers.1.mlp.up_proj.weight"


def open_llm(folder, **options):
    return LLM(folder, **{"device": "cpu", "num_blocks": 256, "max_model_len": 1024, "speculate": "off"} | options)


def answers(llm, prompts=PROMPTS, **options):
    replies = llm.generate(prompts, max_tokens=8, seed=1, logprobs=2, ignore_eos=True, progress=False, **options)
    return [reply.logprobs for reply in replies]


def fresh_answers(folder, prompts=PROMPTS, **options):
    with open_llm(folder, **options) as llm:
        return answers(llm, prompts)


def trained(source, target, seed=0, auto=AutoModelForCausalLM, dtype="auto"):
    """Return Transformers' model with every weight changed, and the folder in which it is saved."""
    model, generator = auto.from_pretrained(source, dtype=dtype), torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        tensor *= 1 + 0.2 * torch.randn(tensor.shape, generator=generator)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("model*.safetensors*"))
    model.save_pretrained(target)
    return model, target


def with_tensors(source, target, tensors):
    shutil.copytree(source, target)
    tensors = load_file(source / "model.safetensors") | tensors
    save_file({name: each for name, each in tensors.items() if each is not None}, target / "model.safetensors")
    return target


def with_settings(source, target, **settings):
    config = shutil.copytree(source, target) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return target


@pytest.fixture
def llm():
    with open_llm(tiny_checkpoint()) as llm:
        yield llm


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """Other weights for `llm`: their folder, and the answers that they give."""
    _, folder = trained(tiny_checkpoint(), tmp_path_factory.mktemp("new") / "model")
    return folder, fresh_answers(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "cpu") for name in MODELS] + [(name, "reference") for name in ("biases", "phi3", "gemma3", "qwen3_5")],
)
def test_tensors_in_memory_and_folders_give_the_bits_of_a_new_llm(name, backend, tmp_path):
    source = MODELS[name]()
    model, folder = trained(source, tmp_path / "new")
    expected = fresh_answers(folder, attention_backend=backend)
    with open_llm(source, attention_backend=backend) as llm:
        before = answers(llm)
        assert before != expected
        llm.update_weights(model.state_dict())
        assert answers(llm) == expected
        llm.update_weights(source)
        assert answers(llm) == before
        llm.update_weights(pair for path in folder.glob("*.safetensors") for pair in load_file(path).items())
        assert answers(llm) == expected


def _sliced(tensor):
    return torch.stack([tensor, tensor], dim=-2)[..., 0, :]


FORMS = {
    "with gradients": lambda name, tensor: (name, tensor.requires_grad_() * 1),
    "transposed": lambda name, tensor: (name, tensor.t().contiguous().t()),
    "sliced": lambda name, tensor: (name, _sliced(tensor)),
    "float64": lambda name, tensor: (name, tensor.double()),
    "numpy": lambda name, tensor: (name, tensor.numpy()),
    "numpy, backwards": lambda name, tensor: (name, tensor.numpy()[::-1].astype(">f4")[::-1]),
    "wrapped": lambda name, tensor: (f"module._orig_mod.{name}".replace(".mlp", "._fsdp_wrapped_module.mlp"), tensor),
    "unprefixed": lambda name, tensor: (name.removeprefix("model."), tensor),
}


@pytest.mark.parametrize("form", FORMS)
def test_tensors_may_come_in_any_form(llm, new, form):
    folder, expected = new
    llm.update_weights(FORMS[form](*pair) for pair in load_file(folder / "model.safetensors").items())
    assert answers(llm) == expected


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_later_changes_to_the_callers_tensors_do_not_reach_the_engine(backend, tmp_path):
    model, folder = trained(tiny_checkpoint(), tmp_path / "new")
    with open_llm(tiny_checkpoint(), attention_backend=backend) as llm:
        llm.update_weights(model.named_parameters())
        for tensor in model.state_dict().values():
            tensor.zero_()
        assert answers(llm) == fresh_answers(folder, attention_backend=backend)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_wider_tensors_are_rounded_to_the_engines_dtype_and_no_further(dtype, tmp_path):
    source = MODELS["odd-tied"]()
    model, folder = trained(source, tmp_path / "new", dtype="float32")
    with open_llm(source, dtype=dtype) as llm:
        llm.update_weights({UP: model.state_dict()[UP]})
        llm.update_weights({name: tensor for name, tensor in model.state_dict().items() if name != UP})
        assert answers(llm) == fresh_answers(folder, dtype=dtype.replace("auto", "bfloat16"))


@pytest.mark.parametrize("given", ["lm_head.weight", "model.embed_tokens.weight"])
def test_either_of_two_tied_weights_sets_both(given, tmp_path):
    source = MODELS["odd-tied"]()
    values = load_file(source / "model.safetensors")["model.embed_tokens.weight"].flip(1)
    with open_llm(source) as llm:
        with pytest.raises(UsageError, match="are tied"):
            llm.update_weights({"lm_head.weight": values, "model.embed_tokens.weight": values * 2})
        llm.update_weights({given: values})
        assert answers(llm) == fresh_answers(
            with_tensors(source, tmp_path / "new", {"model.embed_tokens.weight": values})
        )


def test_a_folder_may_be_the_checkpoints_own_saved_over_and_in_torchs_format(new, tmp_path):
    own = shutil.copytree(tiny_checkpoint(), tmp_path / "own")
    with open_llm(own) as llm:
        (own / "model.safetensors").unlink()
        torch.save(load_file(new[0] / "model.safetensors"), own / "pytorch_model.bin")
        llm.update_weights(str(with_settings(own, tmp_path / "copy", use_cache=False, pad_token_id=5)))
        assert answers(llm) == new[1]
        llm.update_weights(tiny_checkpoint())
        llm.update_weights(own)
        assert answers(llm) == new[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_no_older_kv_or_snapshot_is_hit_and_drafts_change_nothing(name, tmp_path):
    source, prompt = MODELS[name](), [(PROMPTS[1] * 20)[: SNAPSHOT_TOKENS + 30]]
    model, folder = trained(source, tmp_path / "new")

    def run(llm):
        [reply] = llm.generate(prompt, max_tokens=40, temperature=0, logprobs=0, ignore_eos=True, progress=False)
        return reply.usage.cached_tokens > 0, reply.logprobs

    with open_llm(folder) as fresh:
        _, expected = run(fresh)
    with open_llm(source, speculate=tiny_checkpoint(), num_blocks=1024) as llm:
        assert [run(llm)[0] for _ in range(2)] == [False, True]
        llm.update_weights(model.state_dict())
        assert [run(llm) for _ in range(3)] == [(False, expected), (True, expected), (True, expected)]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_adapters_apply_to_the_new_weights(backend, new):
    options = {"lora": {"own": peft_adapter(tiny_checkpoint())}, "attention_backend": backend}
    with open_llm(tiny_checkpoint(), **options) as llm, open_llm(new[0], **options) as fresh:
        before = answers(llm, model="own")
        llm.update_weights(new[0])
        assert answers(llm, model="own") == answers(fresh, model="own") != answers(llm)
        llm.update_weights(tiny_checkpoint())
        assert answers(llm, model="own") == before


@pytest.mark.parametrize("family", ["qwen3", "starcoder2"])
def test_an_embedding_model_gives_the_vectors_of_a_new_llm(family, tmp_path):
    source = embedding_checkpoint(family)
    model, folder = trained(source, tmp_path / "new", auto=AutoModel)
    with open_llm(source) as llm, open_llm(folder) as fresh:
        before = llm.embed(PROMPTS, progress=False)
        llm.update_weights({f"0.auto_model.{name}": tensor for name, tensor in model.named_parameters()})
        after = llm.embed(PROMPTS, progress=False)
        assert before.vectors != after.vectors == fresh.embed(PROMPTS, progress=False).vectors
        assert "" != before.system_fingerprint != after.system_fingerprint
        llm.update_weights(source)
        assert llm.embed(PROMPTS, progress=False).vectors == before.vectors


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["xlm-roberta", "modernbert"])
def test_an_encoder_gives_the_vectors_of_a_new_llm(family, dtype, tmp_path):
    source = encoder_checkpoint(family, "AutoModelForMaskedLM")
    model, folder = trained(source, tmp_path / "new", auto=AutoModelForMaskedLM)

    def vectors(llm):
        return llm.embed(DOCUMENTS[2:4], progress=False).vectors

    with LLM(source, device="cpu", dtype=dtype) as llm, LLM(folder, device="cpu", dtype=dtype) as fresh:
        before = vectors(llm)
        llm.update_weights(model.state_dict())
        for tensor in model.state_dict().values():
            tensor.zero_()
        assert before != vectors(llm) == vectors(fresh)
        llm.update_weights(source)
        assert vectors(llm) == before


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cross-encoder", "logits"])
def test_a_reranker_gives_the_scores_of_a_new_llm(kind, tmp_path):
    source = logit_reranker("qwen2") if kind == "logits" else cross_encoder_checkpoint("bert")
    auto = AutoModelForCausalLM if kind == "logits" else AutoModelForSequenceClassification
    model, folder = trained(source, tmp_path / "new", auto=auto)

    def results(llm):
        return llm.rerank(QUERY, DOCUMENTS, progress=False).results

    with LLM(source, device="cpu") as llm, LLM(folder, device="cpu") as fresh:
        before = results(llm)
        llm.update_weights(model.named_parameters())
        assert before != results(llm) == results(fresh)


@pytest.mark.slow
def test_models_with_weights_after_the_pooling_are_refused_by_name(tmp_path):
    from sentence_transformers.sentence_transformer.modules import Dense

    sentence_transformer(encoder_checkpoint("bert")).append(Dense(32, 8)).save(str(tmp_path))
    for message, folder in (("Dense layers", tmp_path), ("classification head", classifier_reranker("qwen3"))):
        with LLM(folder, device="cpu") as llm, pytest.raises(UsageError, match=message):
            llm.update_weights(folder)


def fingerprint(llm):
    return llm.generate(PROMPTS[0], max_tokens=1, progress=False)[0].system_fingerprint


def test_the_fingerprint_changes_with_each_update(llm, new):
    with open_llm(tiny_checkpoint()) as other:
        seen = [fingerprint(llm)]
        assert seen == [fingerprint(other)] and seen[0].startswith("fp_")
        for each in (llm, llm, other):
            each.update_weights(new[0])
            seen.append(fingerprint(each))
    assert len(set(seen)) == 4


def test_a_bad_call_names_its_cause_and_changes_nothing(llm, new, tmp_path):
    good = load_file(new[0] / "model.safetensors")
    up = good.pop(UP)
    damaged = shutil.copytree(new[0], tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"short")
    calls = {
        f"no weight {UP}s; the nearest is layers.1.mlp.up_proj.weight": good | {f"{UP}s": up},
        "no weight model.layers.2": good | {UP.replace("1", "2"): up},
        "no weight model.layers.1.mlp.up_proj.bias": good | {UP.replace("weight", "bias"): up[:, 0]},
        "merge the adapter": good | {UP.replace("weight", "lora_A.weight"): up},
        r"the shape \[64, 96\], but the model's has \[96, 64\]": good | {UP: up.T},
        "dtype torch.int8": good | {UP: up.to(torch.int8)},
        "dtype torch.complex64": good | {UP: up.to(torch.complex64)},
        "dtype object": good | {UP: up.numpy().astype(object)},
        f"{UP} holds NaN": good | {UP: up.index_fill(0, torch.tensor(95), torch.nan)},
        "infinity": good | {UP: up.index_fill(1, torch.tensor(3), -torch.inf)},
        "too large for torch.float32": good | {UP: up.double() * 1e200},
        "meta device": good | {UP: up.to("meta")},
        "is a list": good | {UP: up.tolist()},
        "given twice": [*good.items(), (UP, up), (UP, up)],
        "found a Tensor": iter(good.values()),
        "found a NoneType": None,
        "none of the weights": {},
        "is not a folder": tmp_path / "missing",
        "config.json": tmp_path,
        "damaged or cut short": damaged,
        "no tensor layers.1.mlp.up_proj.weight": with_tensors(new[0], tmp_path / "partial", {UP: None}),
        "its model_type is 'mistral', not 'llama'": tiny_checkpoint("mistral"),
        "its rms_norm_eps is 0.1": with_settings(new[0], tmp_path / "eps", rms_norm_eps=0.1),
        "is quantised": write_quantized(new[0], tmp_path, gptq())[0],
    }
    before = answers(llm), fingerprint(llm)
    for message, weights in calls.items():
        with pytest.raises(UsageError, match=message):
            llm.update_weights(weights)
    assert llm.generate(PROMPTS[1], max_tokens=1, progress=False)[0].usage.cached_tokens > 0
    assert (answers(llm), fingerprint(llm)) == before
    llm.close()
    with pytest.raises(UsageError, match="closed"):
        llm.update_weights(good)


def test_the_fallback_refuses_some_of_the_experts_that_it_holds_as_one_tensor():
    source = MODELS["fallback-moe"]()
    with open_llm(source) as llm:
        for left_out in (".experts.3.", ".experts.3.up_proj", ".up_proj"):
            some = {
                name: each for name, each in load_file(source / "model.safetensors").items() if left_out not in name
            }
            with pytest.raises(UsageError, match=r"layers\.0\.mlp\.experts"):
                llm.update_weights(some)


@pytest.mark.slow
def test_quantised_models_and_gguf_files_are_refused_by_name(tmp_path):
    source = tiny_checkpoint()
    for message, folder, options in (
        ("quantization='int8'", source, {"quantization": "int8"}),
        (r"is quantised \(int4\)", write_quantized(source, tmp_path, gptq())[0], {}),
        ("is a GGUF file", write_gguf(source, tmp_path / "model.gguf"), {}),
    ):
        with (
            open_llm(folder, attention_backend="reference", **options) as llm,
            pytest.raises(UsageError, match=message),
        ):
            llm.update_weights(source)


def test_each_batch_beside_updates_has_one_set_of_weights(llm, new):
    sets = [(tiny_checkpoint(), answers(llm)), new]
    stop, ran = threading.Event(), threading.Semaphore(0)

    def generate():
        seen = []
        while not stop.is_set():
            seen.append(answers(llm))
            ran.release()
        return seen

    with ThreadPoolExecutor(2) as pool:
        threads = [pool.submit(generate) for _ in range(2)]
        try:
            for step in range(1, 12):
                llm.update_weights(sets[step % 2][0])
                assert answers(llm) == sets[step % 2][1]
                assert ran.acquire(timeout=60)
        finally:
            stop.set()
    assert all(each in (sets[0][1], sets[1][1]) for thread in threads for each in thread.result())


def test_updates_leave_nothing_behind_and_change_no_shared_file(new, tmp_path, monkeypatch):
    with open_llm(tiny_checkpoint()) as llm:  # The kernels are now in this process, and need no second compilation.
        before = answers(llm)
    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path / "cache"))

    tensors = {name: each.clone() for name, each in load_file(new[0] / "model.safetensors").items()}

    def files():
        paths = [path for folder in (cache_folder(), tiny_checkpoint()) for path in folder.rglob("*") if path.is_file()]
        return {path: sha256(path.read_bytes()).digest() for path in paths}

    def held(updates):
        llm.update_weights(new[0])
        for _ in range(updates):
            llm.update_weights(tensors)
        gc.collect()
        mapped = [each.path for each in psutil.Process().memory_maps(grouped=False) if str(new[0]) in each.path]
        return tracemalloc.get_traced_memory()[0], (psutil.Process().num_fds(), mapped, addresses())

    def addresses():
        return [array.ctypes.data for array in llm._engine.model._space.weights.values()]

    with open_llm(tiny_checkpoint()) as llm, open_llm(tiny_checkpoint()) as other:
        old_files = files()
        held(2)
        tracemalloc.start()
        try:
            (early_bytes, early), (late_bytes, late) = held(4), held(100)
        finally:
            tracemalloc.stop()
        assert late == early and late_bytes - early_bytes < 40_000
        assert files() == old_files
        assert (answers(llm), answers(other)) == (new[1], before)


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "gpt2"])
def test_closing_frees_the_updated_weights_at_once(name):
    with open_llm(MODELS[name]()) as llm:
        llm.update_weights(MODELS[name]())
        held = weakref.ref(llm._engine.model.module if name == "gpt2" else llm._engine.model._space)
    assert held() is None
