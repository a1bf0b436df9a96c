"""Adapters are read as PEFT saves them, and whatever would not give PEFT's output is refused by its name."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from clusterctl import LLM
from llm_engine.checkpoint.lora import source
from llm_engine.checkpoint.lora.content import store_adapter
from llm_engine.checkpoint.source import find as model_source
from llm_engine.config import Adapter, EngineOptions
from llm_engine.core import loader
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import RequestError, StartError
from tests.support.adapters import EVERY_LAYER, PATTERNS, peft_adapter, peft_greedy
from tests.support.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.slow  # PEFT and Transformers take seconds to import.
PROMPT = list(range(20, 60))
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
SMALL = {"device": "cpu", "num_blocks": 64, "max_model_len": 128}


def plan(*lora, model=None):
    return plan_engine(EngineOptions(str(model or tiny_checkpoint()), lora=lora, **SMALL))


def altered(folder, settings=None, tensors=None):
    """Copy an adapter, with `settings` written over its config and `tensors` over its own. None removes a tensor."""
    folder = shutil.copytree(peft_adapter(tiny_checkpoint()), folder / "adapter")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | (settings or {})))
    save_file({k: v for k, v in (load_file(weights) | (tensors or {})).items() if v is not None}, weights)
    return folder


def zeros(*shape):
    return np.zeros(shape, np.float32)


def factors(module):
    return {f"{module}.lora_A.weight": zeros(16, 64), f"{module}.lora_B.weight": zeros(64, 16)}


def test_an_llm_answers_with_the_adapter_that_a_call_names():
    base = tiny_checkpoint()
    folders = {"every": peft_adapter(base, **EVERY_LAYER), "some": peft_adapter(base, **PATTERNS)}
    with LLM(base, lora=folders, **SMALL) as llm:
        for name in (None, "every", "some"):
            [first] = llm.generate(PROMPT, model=name, max_tokens=6, temperature=0, progress=False)
            assert first.token_ids == peft_greedy(base, folders.get(name), PROMPT, 6)
            assert first.usage.cached_tokens == 0  # The others' KV is for the same tokens.
        assert llm.generate(PROMPT, model="every", max_tokens=1, progress=False)[0].usage.cached_tokens == 32
        with pytest.raises(RequestError, match="'other' is not served"):
            llm.generate(PROMPT, model="other")


def test_an_adapter_as_the_model_finds_its_base_and_brings_its_own_chat_template(tmp_path):
    base = shutil.copytree(tiny_checkpoint(), tmp_path / "models" / "base")
    folder = altered(tmp_path / "runs", {"base_model_name_or_path": "models/base"})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(base / name, folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with LLM(folder, **SMALL) as llm:
        [reply] = llm.generate(PROMPT, max_tokens=6, temperature=0, progress=False)
        assert reply.token_ids == peft_greedy(base, folder, PROMPT, 6)
        assert llm.chat([{"role": "user", "content": "?"}], max_tokens=1, progress=False)[0].usage.prompt_tokens == 1


@pytest.mark.parametrize("base", [None, "/no/such/folder"])
def test_an_adapter_whose_base_is_not_found_says_how_to_name_it(tmp_path, base):
    with pytest.raises(StartError, match=r"is an adapter .* give --model BASE --lora NAME="):
        plan(model=altered(tmp_path, {"base_model_name_or_path": base}))


def test_a_hub_adapter_is_downloaded_once_as_an_adapter_or_as_the_model(tmp_path, monkeypatch):
    remote, snapshot, asked = altered(tmp_path), tmp_path / "snapshot", []

    def download(repository, revision, names):
        snapshot.mkdir(exist_ok=True)
        for name in names:
            asked.append(name)
            shutil.copy(remote / name, snapshot)
        return snapshot

    for module in (source, model_source):
        monkeypatch.setattr(module, "repository_files", lambda *_: {each.name: 1 for each in remote.iterdir()})
        monkeypatch.setattr(module, "download_files", download)
        monkeypatch.setattr(module, "cached_snapshot", lambda *_: snapshot if snapshot.exists() else None)
    cold = plan(model="someone/adapter")
    for module in (source, model_source):
        monkeypatch.setattr(module, "repository_files", None)
    assert plan("a=someone/adapter").adapters[0].id == cold.default_adapter.id
    assert plan(model="someone/adapter").name == "someone/adapter"
    assert asked == ["adapter_config.json", "adapter_model.safetensors"]


def test_the_id_follows_the_content_alone(tmp_path):
    vision = {"base_model.model.model.vision_tower.layers.0.self_attn.q_proj.lora_A.weight": zeros(16, 9)}
    same = altered(tmp_path / "same", {"lora_dropout": 0.3, "modules_to_save": ["score"]}, vision)
    config = same / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    scaled = altered(tmp_path / "scaled", {"lora_alpha": 33})
    first, second, third = plan(f"a={peft_adapter(tiny_checkpoint())}", f" b = {same}", f"c={scaled}").adapters
    assert first.id == second.id != third.id
    assert (second.name, second.rank) == ("b", 16)


@pytest.mark.parametrize(
    ("settings", "tensors", "reason"),
    [
        ({"use_dora": True}, None, "use_dora"),
        ({"peft_type": "IA3"}, None, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "pissa"),
        ({"alora_invocation_tokens": [5]}, None, "alora_invocation_tokens"),
        ({"r": "many"}, None, "not valid"),
        ({"r": 8}, None, "has the rank 16, but .* says 8"),
        ({"r": 0}, None, "not from 1 to 512"),
        ({"alpha_pattern": {"(": 2}}, None, "not valid"),
        (None, {"base_model.model.lm_head.weight": zeros(384, 64)}, "modules_to_save"),
        (None, factors("base_model.model.lm_head"), "adapts lm_head"),
        (None, {"base_model.model.model.embed_tokens.lora_embedding_A": zeros(16, 384)}, "embed_tokens"),
        (None, {f"{QUERY}.base_layer.bias": zeros(64)}, "biases"),
        (None, {f"{QUERY}.lora_A.weight": None}, "only its lora_B"),
        (None, {f"{QUERY}.lora_A.weight": zeros(16, 65)}, "does not fit .* made for"),
        (None, {f"{QUERY}.lora_A.weight": zeros(16, 64) + np.nan}, "not finite"),
        (None, factors(QUERY.replace("0", "7")), "layers.7.* lacks"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, settings, tensors, reason):
    with pytest.raises(StartError, match=reason):
        plan(f"a={altered(tmp_path, settings, tensors)}")


def test_tensors_that_no_model_could_take_are_refused_before_the_model_is_looked_for(tmp_path):
    absent = str(tmp_path / "absent")
    folder = altered(tmp_path, {"base_model_name_or_path": absent}, {"base_model.model.lm_head.weight": zeros(384, 64)})
    for lora, model in (([f"a={folder}"], absent), ([], folder)):
        with pytest.raises(StartError, match="modules_to_save"):
            plan(*lora, model=model)


def test_an_adapter_outlives_the_pruning_that_ends_a_long_start(tmp_path, monkeypatch):
    config = replace(plan(), backend="reference")  # This path has nothing to prepare.
    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path))
    monkeypatch.setenv("CLUSTERCTL_CACHE_SIZE", "1")
    monkeypatch.setattr(loader, "START_S", -1)
    served, _ = store_adapter(b"served"), store_adapter(b"forgotten")
    loader.prepare_model(replace(config, adapters=(Adapter("a", "a", served, 1),)))
    assert [path.stem for path in tmp_path.glob("adapters/*")] == [served]


def test_wrong_names_and_paths_are_refused(tmp_path):
    good, cut, pickled = peft_adapter(tiny_checkpoint()), altered(tmp_path / "cut"), altered(tmp_path / "pickled")
    (cut / "adapter_model.safetensors").write_bytes((good / "adapter_model.safetensors").read_bytes()[:-9])
    (pickled / "adapter_model.safetensors").rename(pickled / "adapter_model.bin")
    for given, reason in {
        (str(good),): "NAME=PATH",
        (f"a b={good}",): "cannot be named",
        (f"a={good}", f"a={good}"): "two adapters",
        (f"a={tmp_path}/none",): "no folder",
        (f"a={good}/adapter_config.json",): "is a file",
        (f"a={cut.parent}",): "one of its folders: adapter",
        (f"a={tiny_checkpoint()}",): "no adapter_config.json",
        (f"a={cut}",): "cut short",
        (f"a={pickled}",): "pickle",
    }.items():
        with pytest.raises(StartError, match=reason):
            plan(*given)
    with pytest.raises(StartError, match="takes no LoRA"):
        plan(f"a={good}", model=tiny_checkpoint("gpt2"))
