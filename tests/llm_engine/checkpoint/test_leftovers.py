"""What trainers, mergers and converters leave in a folder is read as `from_pretrained` reads it."""

import json
import os
import shutil
from hashlib import sha256

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from clusterctl import LLM
from llm_engine.checkpoint import files
from llm_engine.checkpoint.source.find import check_local_model
from llm_engine.checkpoint.source.local import means_path
from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import StartError
from tests.support import reference
from tests.support.checkpoints import tiny_checkpoint

PROMPT = [5, 80, 200, 17, 33]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_checkpoint(), tmp_path / "model")


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def other_weights():
    return load_file(tiny_checkpoint(seed=1) / "model.safetensors")


def save_shards(folder, weights, save, name):
    shards = {tensor: f"{place % 2}-{name}" for place, tensor in enumerate(weights)}
    for shard in set(shards.values()):
        save({tensor: weights[tensor] for tensor in weights if shards[tensor] == shard}, folder / shard)
    (folder / f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def only_the_head_of_a_tied_pair(folder, weights):
    configure(folder, tie_word_embeddings=True)
    return {name: tensor for name, tensor in weights.items() if name != EMBEDDING}


def tied_in_the_config_alone(folder, weights):
    configure(folder, tie_word_embeddings=True)
    return weights


def some_names_without_the_prefix(folder, weights):
    return {name.removeprefix("model.") if "mlp" in name else name: tensor for name, tensor in weights.items()}


def buffers_and_other_heads(folder, weights):
    other = other_weights()
    return weights | {
        "draft.embed_tokens.weight": other[EMBEDDING],
        "medusa.0.lm_head.weight": other[HEAD][:7].clone(),
        "v_head.summary.weight": torch.ones(1, 64),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
        "model.position_ids": torch.ones(1, 9, dtype=torch.int32),
    }


def layers_that_the_config_prunes(folder, weights):
    configure(folder, num_hidden_layers=1)
    return weights


def double_precision(folder, weights):
    return {name: tensor.double() for name, tensor in weights.items()}


def stale_shards(folder, weights):
    save_shards(folder, other_weights(), save_file, "model.safetensors")
    return weights


def a_stale_index_and_pickle(folder, weights):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {HEAD: "deleted.safetensors"}}))
    torch.save(other_weights(), folder / "pytorch_model.bin")
    return weights


def a_file_that_the_config_names(folder, weights):
    configure(folder, transformers_weights="merged.safetensors")
    save_file(weights, folder / "merged.safetensors")
    return other_weights()


def a_pickle_with_a_shared_tensor(folder, weights):
    configure(folder, tie_word_embeddings=True)
    torch.save(weights | {HEAD: weights[EMBEDDING]}, folder / "pytorch_model.bin")
    (folder / "model-Q8_0.gguf").write_bytes(b"a converter's output")


def shards_in_torchs_old_format(folder, weights):
    def save(tensors, path):
        torch.save(tensors, path, _use_new_zipfile_serialization=False)

    save_shards(folder, weights, save, "pytorch_model.bin")


def loose_numbers_in_the_generation_config(folder, weights):
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 50.0, "top_p": 0}')
    return weights


@pytest.mark.slow
@pytest.mark.parametrize(
    "alter",
    [
        only_the_head_of_a_tied_pair,
        tied_in_the_config_alone,
        some_names_without_the_prefix,
        buffers_and_other_heads,
        layers_that_the_config_prunes,
        double_precision,
        stale_shards,
        a_stale_index_and_pickle,
        a_file_that_the_config_names,
        a_pickle_with_a_shared_tensor,
        shards_in_torchs_old_format,
        loose_numbers_in_the_generation_config,
    ],
)
def test_a_folder_gives_the_logprobs_of_transformers_on_the_tuned_path(folder, alter):
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    if saved := alter(folder, weights):
        save_file(saved, path)
    assert plan_engine(EngineOptions(str(folder), device="cpu")).path == "tuned"
    assert_same_logprobs(folder)


@pytest.mark.slow
def test_the_fallback_reads_a_pickle(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("gpt2"), tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_same_logprobs(folder)


def assert_same_logprobs(folder):
    with LLM(folder, device="cpu", dtype="float32", num_blocks=64, speculate="off") as llm:
        [reply] = llm.generate(PROMPT, max_tokens=0, prompt_logprobs=0, progress=False)
    expected = reference.logprobs(folder, PROMPT)[np.arange(len(PROMPT) - 1), PROMPT[1:]]
    np.testing.assert_allclose([each.logprob for each in reply.prompt_logprobs[1:]], expected, atol=1e-3)


def test_a_pickle_that_would_run_code_is_refused(folder, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (folder / "model.safetensors").unlink()
    torch.save({HEAD: MakesFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(StartError, match="its code is never run"):
        files.open_checkpoint("model", folder)
    assert not (tmp_path / "made").exists()


def refusal(model, **options):
    with pytest.raises(StartError) as caught:
        check_local_model(EngineOptions(str(model), **options))
    return str(caught.value)


def test_a_trainers_output_folder_lists_its_checkpoints(folder, tmp_path):
    for step in (1000, 500):
        shutil.copytree(folder, tmp_path / "run" / f"checkpoint-{step}")
    assert refusal(tmp_path / "run").endswith("give the folder of one: checkpoint-500, checkpoint-1000")


def test_a_folder_without_a_tokenizer_points_to_the_flag(folder):
    (folder / "tokenizer.json").unlink()
    assert "give --tokenizer" in refusal(folder)
    check_local_model(EngineOptions(str(folder), tokenizer=str(tiny_checkpoint())))


def test_mistrals_own_format_is_named(folder):
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    assert "only in Mistral's own format" in refusal(folder)
    (folder / "config.json").rename(folder / "params.json")
    assert "only in Mistral's own format" in refusal(folder)


def test_a_mistyped_folder_is_told_from_a_hub_id(tmp_path, monkeypatch):
    for name in ("models/merged", "google/gemma-3-1b-it", "run/checkpoint-500"):
        (tmp_path / name).mkdir(parents=True)
    for path in ("models/mreged", "models/merge", "models/Merged", "models/a/b", "run/checkpoint-50", "x/y.gguf"):
        assert means_path(path, tmp_path), path
    for hub_id in ("google/gemma-3-1b-pt", "google/gemma-3-12b-it", "google/gemma-3-1b-it-gguf:Q4_0", "a/b", "gpt2"):
        assert not means_path(hub_id, tmp_path), hub_id
    monkeypatch.chdir(tmp_path)
    assert refusal("models/mreged") == "there is no folder models/mreged; did you mean models/merged?"


def test_weights_in_a_xet_cache_are_hashed_once_and_checked(folder, tmp_path, monkeypatch):
    content, plain_id = (folder / "model.safetensors").read_bytes(), files.open_checkpoint("", folder).weights_id
    snapshot = tmp_path / "hub/models--a--b/snapshots/commit"
    shutil.move(folder, snapshot)
    blob, shared = snapshot / "../../blobs" / sha256(content).hexdigest(), tmp_path / "hub/blobs/ab" / ("ab" * 32)
    blob.parent.mkdir(), shared.parent.mkdir(parents=True)
    (snapshot / "model.safetensors").rename(shared)
    blob.symlink_to(f"../../blobs/ab/{shared.name}")
    (snapshot / "model.safetensors").symlink_to(f"../../blobs/{blob.name}")

    assert files.open_checkpoint("", snapshot).weights_id == plain_id
    with monkeypatch.context() as patch:
        patch.setattr(files, "file_digest", lambda *_: pytest.fail("the weights were read again"))
        assert files.open_checkpoint("", snapshot).weights_id == plain_id
    shared.write_bytes(content[:-4] + bytes(4))
    with pytest.raises(StartError, match="in the hub's cache is damaged"):
        files.open_checkpoint("", snapshot)
