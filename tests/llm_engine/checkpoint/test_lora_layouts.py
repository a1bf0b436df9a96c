"""An adapter's config says how its experts' factors are stacked, and what it was made for."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import StartError
from tests.support.adapters import peft_adapter
from tests.support.checkpoints import EXPERT_FAMILIES, tiny_checkpoint

pytestmark = pytest.mark.slow  # PEFT and Transformers take seconds to import.
EXPERTS, RANK, GROUPED = 6, 3, "grouped_by_expert"
# PEFT's outer wrapper is that of down_proj.
GATE_UP, DOWN = "experts.base_layer.lora_B.weight", "experts.lora_B.weight"


def base():
    return tiny_checkpoint("mixtral", **EXPERT_FAMILIES["mixtral"])


def original():
    return peft_adapter(
        base(), target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"], r=RANK
    )


def adapter_id(folder):
    """The id names the matrices that run, and keys their KV."""
    return plan_engine(EngineOptions(str(base()), device="cpu", lora=(f"a={folder}",))).adapters[0].id


def saved_by_unsloth(tmp_path, settings, regrouped=(), shape=(-1, EXPERTS * RANK)):
    folder = shutil.copytree(original(), tmp_path / "adapter")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    tensors = load_file(weights)
    for name in tensors:
        if name.endswith(regrouped):
            tensors[name] = tensors[name].reshape(-1, RANK, EXPERTS).swapaxes(1, 2).reshape(shape).copy()
    save_file(tensors, weights)
    return folder


@pytest.mark.parametrize(
    "saved",
    [
        ({"lora_B_layout": "rank_major"},),
        ({"lora_B_layout": GROUPED}, (GATE_UP, DOWN)),
        ({"lora_B_layout": GROUPED}, (GATE_UP, DOWN), (-1, EXPERTS, RANK)),
        ({"unsloth_fused_expert_lora": {"lora_A_layout": GROUPED, "lora_B_layout": GROUPED}}, (GATE_UP, DOWN)),
        ({"unsloth_fused_expert_lora": {"parameters": {"down_proj": {"lora_B_layout": GROUPED}}}}, (DOWN,)),
    ],
)
def test_each_layout_gives_the_matrices_of_the_same_adapter_in_pefts(tmp_path, saved):
    assert adapter_id(saved_by_unsloth(tmp_path, *saved)) == adapter_id(original())


def test_the_same_file_in_another_layout_has_kv_of_its_own(tmp_path):
    assert adapter_id(saved_by_unsloth(tmp_path, {"lora_B_layout": GROUPED})) != adapter_id(original())


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"lora_B_layout": "novel"}, "'novel'.*lora_B_layout"),
        ({"unsloth_fused_expert_lora": {"lora_A_layout": "rank_major"}}, "lora_A_layout"),
        ({"task_type": "SEQ_CLS"}, "is a classifier"),
        ({"task_type": "FEATURE_EXTRACTION"}, "was made for embeddings"),
    ],
)
def test_an_unknown_layout_or_another_task_is_refused(tmp_path, settings, reason):
    with pytest.raises(StartError, match=reason):
        adapter_id(saved_by_unsloth(tmp_path, settings))
