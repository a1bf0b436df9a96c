"""Adapters reach the right matrices under each family's names, and as older versions of the libraries wrote them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from llm_engine.planning.adapters import import_adapter
from llm_engine.spec.errors import StartError
from tests.llm_engine.models.test_lora import SEQUENCES, errors, logprobs, plan
from tests.support.adapters import EVERY_LAYER, peft_adapter
from tests.support.checkpoints import EXPERT_FAMILIES, tiny_checkpoint
from tests.support.dense_families import dense_checkpoint
from tests.support.expert_families import published_checkpoint
from tests.support.mamba_families import mamba_checkpoint
from tests.support.vision_models import vision_checkpoint

pytestmark = pytest.mark.slow  # PEFT and Transformers take seconds to import.
EXPERTS, RANK = 6, 3
GATED, UNGATED = ["experts.gate_up_proj", "experts.down_proj"], ["experts.up_proj", "experts.down_proj"]


def stacked(parameters, modules=()):
    return {"r": RANK, "target_modules": modules, "target_parameters": parameters}


def mixtral(**changes):
    return tiny_checkpoint("mixtral", **EXPERT_FAMILIES["mixtral"] | changes)


def nemotron(**changes):
    return mamba_checkpoint("nemotron_h_moe", **changes)


def rewritten(source, target, change=dict, **settings):
    folder = shutil.copytree(source, target)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(change(load_file(weights)), weights)
    return folder


def adapter_id(config, folder):
    """The id names the matrices that run."""
    return import_adapter(config, "a", str(folder), print).id


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        (
            lambda: mamba_checkpoint("granite_hybrid_moe"),
            stacked([*GATED, "router.weight"], ["in_proj", "out_proj", "input_linear", "output_linear"]),
        ),
        (nemotron, stacked(UNGATED, ["in_proj", "up_proj", "down_proj", "k_proj"])),
        (lambda: published_checkpoint("lfm3"), EVERY_LAYER),
    ],
    ids=["granite", "nemotron_h", "lfm3"],
)
def test_a_family_whose_modules_have_two_names_equals_peft(base, settings):
    folders = [peft_adapter(base(), **settings)]
    ours = logprobs(plan(base(), attention_backend="reference"), folders, SEQUENCES[:1])
    assert max(errors(ours, base(), folders)) < 1e-3


def as_peft_0_18(tensors):
    """It has A as [experts, rank, outputs] and B as [inputs, rank, experts]."""
    for name in [name for name in tensors if "lora_A" in name]:
        other = name.replace("lora_A", "lora_B")
        a, b = tensors[name].reshape(EXPERTS, RANK, -1), tensors[other].reshape(-1, RANK, EXPERTS)
        tensors[name] = b.transpose(2, 1, 0).reshape(EXPERTS * RANK, -1).copy()
        tensors[other] = a.transpose(2, 1, 0).reshape(-1, RANK * EXPERTS).copy()
    return tensors


@pytest.mark.parametrize(
    ("base", "parameters", "sizes_tell"),
    [
        (mixtral, GATED, True),
        (lambda: mixtral(intermediate_size=32), GATED, True),  # Gates and ups together are square, as OLMoE's are.
        (lambda: mixtral(intermediate_size=32), GATED[:1], False),
        (nemotron, UNGATED, False),
    ],
    ids=["oblong", "one square", "only a square", "no gates"],
)
def test_peft_0_18_transposed_the_experts_factors(tmp_path, base, parameters, sizes_tell):
    config, current = plan(base()), peft_adapter(base(), **stacked(parameters))
    for version in ("0.18.1", None):
        old = rewritten(current, tmp_path / f"old{version}", as_peft_0_18, peft_version=version)
        assert adapter_id(config, old) == adapter_id(config, current)
    misdated = rewritten(current, tmp_path / "misdated", peft_version="0.18.1")
    assert (adapter_id(config, misdated) == adapter_id(config, current)) == sizes_tell


def test_stacks_that_nothing_tells_apart_are_refused():
    base = nemotron(moe_intermediate_size=64)
    with pytest.raises(StartError, match="fits both up_proj and down_proj"):
        adapter_id(plan(base), peft_adapter(base, **stacked(UNGATED)))


def test_keys_and_values_of_layers_that_share_kv_are_left_out(tmp_path):
    def on_every_layer(tensors):
        for name in [name for name in tensors if "q_proj" in name]:
            for projection in ("k_proj", "v_proj"):
                tensors.setdefault(name.replace("q_proj", projection), tensors[name])
        return tensors

    base = dense_checkpoint("gemma4-e2b")
    config, current = plan(base), peft_adapter(base, **EVERY_LAYER)
    old = rewritten(current, tmp_path / "old", on_every_layer)
    sizes = [len(load_file(each / "adapter_model.safetensors")) for each in (current, old)]
    assert sizes[0] < sizes[1]
    assert adapter_id(config, old) == adapter_id(config, current)


@pytest.mark.parametrize("module", ["vision_model.encoder.layers.0.mlp.fc1", "connector.modality_projection.proj"])
def test_an_adapter_that_changes_the_vision_tower_is_served_only_for_text(tmp_path, module):
    def with_tower(value):
        def change(tensors):
            text = {name.replace("model.layers", "model.text_model.layers"): each for name, each in tensors.items()}
            tower = {"A": np.ones((16, 32), np.float32), "B": np.full((48, 16), value, np.float32)}
            return text | {f"base_model.model.model.{module}.lora_{side}.weight": each for side, each in tower.items()}

        return rewritten(of_text_model, tmp_path / str(value), change)

    of_text_model = peft_adapter(tiny_checkpoint(), r=16, target_modules=["q_proj", "o_proj"])
    seeing, text_only = (plan(vision_checkpoint("idefics3"), max_images=count) for count in (1, 0))
    untrained, trained = with_tower(0), with_tower(1)
    assert adapter_id(seeing, untrained) == adapter_id(text_only, trained) == adapter_id(text_only, of_text_model)
    with pytest.raises(StartError, match=f"adapts the vision tower.*{module}.*--max-images 0"):
        adapter_id(seeing, trained)
