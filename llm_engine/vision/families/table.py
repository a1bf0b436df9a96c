"""The families that take images, by their `model_type`."""

from typing import Any

import torch

from llm_engine.backends.transformers import load_config
from llm_engine.vision.families.family import CannotSee, Tower
from llm_engine.vision.families.gemma import Gemma3, Gemma4, Gemma4Unified
from llm_engine.vision.families.mistral import Mistral3
from llm_engine.vision.families.qwen import Qwen3_5, Qwen3VL
from llm_engine.vision.families.smolvlm import SmolVLM

TOWERS: dict[str, type[Tower]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), SmolVLM),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), Qwen3VL),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Qwen3_5),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "mistral3": Mistral3,
}


def empty_tower(model_settings: dict[str, Any], processor_settings: dict[str, Any]) -> Tower:
    """Return the tower that the content of a config.json describes, with tensors that have shapes but no memory."""
    if (model_type := model_settings["model_type"]) not in TOWERS:
        raise CannotSee(f"the vision tower of {model_type} is not supported")
    config = load_config(model_settings)
    with torch.device("meta"):
        return TOWERS[model_type](config, processor_settings).eval()
