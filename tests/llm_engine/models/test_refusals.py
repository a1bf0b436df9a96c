"""What cannot be served is refused at start, in one line that names the cause."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GPT2Model

from llm_engine.checkpoint.source.find import check_local_model
from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gguf_files import write_gguf


def refusal(model):
    with pytest.raises(StartError) as caught:
        plan_engine(EngineOptions(str(model), device="cpu"))
    assert "\n" not in str(caught.value)
    return str(caught.value).replace(str(model), "MODEL")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers 1,000,000,000"),
        ({"head_dim": 2**40}, "more than its tensors hold"),
        ({"model_type": "mamba"}, "state-space"),
        ({"model_type": "jamba"}, "state-space"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised (hqq)"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "remote code"),
        ({"model_type": "own"}, "'own', which Transformers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 128}, "but its config.json describes [128, 64]"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
    ],
)
def test_a_config_is_refused(own_checkpoint, settings, words):
    assert words in refusal(own_checkpoint(settings))


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("bloom", {}, "ALiBi"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "attention sinks"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "both directions"),
    ],
)
def test_attention_that_ours_cannot_reproduce_is_refused(family, settings, words):
    assert words in refusal(tiny_checkpoint(family, **settings))


def test_a_model_that_ignores_the_positions_it_is_given_is_refused(own_checkpoint, monkeypatch, tmp_path):
    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path))
    forward = GPT2Model.forward
    monkeypatch.setattr(GPT2Model, "forward", lambda *given, position_ids, **named: forward(*given, **named))
    assert "places its tokens outside attention" in refusal(own_checkpoint(family="gpt2"))


def test_the_fallback_does_not_invent_weights(own_checkpoint):
    assert "has no tensor transformer.h.2" in refusal(own_checkpoint({"n_layer": 3}, family="gpt2"))
    assert "but its config.json describes" in refusal(own_checkpoint({"n_inner": 32}, family="gpt2"))


def test_eight_bit_tensors_are_refused_even_if_the_config_hides_them(own_checkpoint):
    path = own_checkpoint() / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, path)
    assert "quantised" in refusal(path.parent)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", None, "MODEL has no config.json"),
        ("config.json", b"{", "not valid JSON"),
        ("config.json", b"[]", "JSON object"),
        ("model.safetensors", None, "no safetensors"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "run `git lfs pull`"),
        ("generation_config.json", b'{"top_p": 7}', "top_p 7"),
        ("generation_config.json", b'{"eos_token_id": "</s>"}', "eos_token_id"),
    ],
)
def test_a_missing_or_damaged_file_is_named(own_checkpoint, name, content, words):
    path = own_checkpoint() / name
    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)
    assert words in refusal(path.parent)


def test_a_shard_that_is_cut_short_or_missing_is_named(own_checkpoint):
    shard = max(own_checkpoint(max_shard_size="100KB").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard.name} is damaged or cut short" in refusal(shard.parent)
    shard.unlink()
    assert f"{shard.name} is missing" in refusal(shard.parent)
    (shard.parent / "model.safetensors.index.json").write_text("{}")
    assert "index.json of MODEL is damaged" in refusal(shard.parent)


def test_a_wrong_path_is_not_taken_for_a_hub_id(tmp_path):
    assert "there is no folder" in refusal(tmp_path / "absent")
    assert "is not a GGUF file" in refusal(tiny_checkpoint() / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "architecture"),
    [
        ("llama", "LlamaForSequenceClassification"),
        ("qwen2", "Qwen2ForTokenClassification"),
        ("qwen2", "Qwen2ForRewardModel"),
        ("gpt2", "GPT2ForQuestionAnswering"),  # on the fallback
    ],
)
def test_a_model_with_another_head_is_refused_although_its_embeddings_are_tied(own_checkpoint, family, architecture):
    folder = own_checkpoint({"architectures": [architecture]}, family=family, tie_word_embeddings=True)
    assert f"another task, as {architecture} shows" in refusal(folder)
    with pytest.raises(StartError, match=architecture):  # before Ray starts
        check_local_model(EngineOptions(str(folder)))


@pytest.mark.parametrize("architectures", [None, ["Qwen2Model"]])
def test_where_the_config_names_no_head_the_other_files_tell(own_checkpoint, architectures):
    folder = own_checkpoint({"architectures": architectures}, family="qwen2")
    assert plan_engine(EngineOptions(str(folder), device="cpu")).decoder.tied_embeddings
    (folder / "modules.json").write_text('[{"type": "pylate.models.Dense", "path": "1_Dense"}]')
    assert "a modules.json without Pooling" in refusal(folder)
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"score.weight": torch.ones(2, 64)}, path)
    (folder / "modules.json").unlink()
    assert "its tensor score.weight" in refusal(folder)


@pytest.mark.parametrize(
    "alteration",
    [
        {"metadata": {"qwen2.pooling_type": 4}},
        {"metadata": {"qwen2.classifier.output_labels": ["yes", "no"]}},
        {"tensors": {"cls.output.weight": torch.ones(2, 64).numpy()}},
    ],
)
def test_a_gguf_classifier_is_refused(tmp_path, alteration):
    assert "is a classifier" in refusal(write_gguf(tiny_checkpoint("qwen2"), tmp_path / "model.gguf", **alteration))
