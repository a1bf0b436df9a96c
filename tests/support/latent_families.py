"""Tiny checkpoints of the families with latent attention, in their published layouts."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import tiny_checkpoint
from tests.support.rounding import RoundedModel, _RoundedCache

_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 32.0, "original_max_position_embeddings": 64}
_SHAPE = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "intermediate_size": 96,
    "moe_intermediate_size": 96,
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
}
LATENT_FAMILIES = {
    "deepseek_v3": {
        "first_k_dense_replace": 1,
        "n_group": 3,
        "topk_group": 2,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "deepseek_v2": {  # as V2-Lite
        "first_k_dense_replace": 1,
        "q_lora_rank": None,
        "rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "glm4_moe_lite": {},
    "sarvam_mla": {"q_lora_rank": None},
    "youtu": {"pad_token_id": None},  # Transformers zeroes a padding token's embedding as it loads this family.
}
MISTRAL4 = _SHAPE | {
    "model_type": "mistral4",
    "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
}


def latent_checkpoint(family="deepseek_v3", dtype="float32", **changes):
    return tiny_checkpoint(family, dtype, **_SHAPE | LATENT_FAMILIES[family] | changes)


def edited(folder, target, tensors=lambda tensors: tensors, **settings):
    """Copy a checkpoint, with its tensors passed through a function and these settings in its config."""
    shutil.copytree(folder, target)
    config = json.loads((folder / "config.json").read_text()) | settings
    (target / "config.json").write_text(json.dumps(config))
    save_file(tensors(load_file(folder / "model.safetensors")), target / "model.safetensors", {"format": "pt"})
    return target


def mistral4_checkpoint(target):
    """Transformers has no automatic class for it alone. It is a DeepSeek with fused experts and no routing bias."""
    return edited(
        latent_checkpoint(first_k_dense_replace=0, n_group=1, topk_group=1, fused_experts=True),
        target,
        lambda tensors: {name: each for name, each in tensors.items() if not name.endswith("correction_bias")},
        model_type="mistral4",
        architectures=["Mistral4ForCausalLM"],
        head_dim=48,
        rope_parameters=MISTRAL4["rope_parameters"],
    )


class LatentRoundedModel(RoundedModel):
    """Transformers caches a latent in the place of a key, and the rotary key in that of a value."""

    def logprobs(self, token_ids):
        cache = _RoundedLatents(self._to_integers)
        return self.model(torch.tensor([token_ids]), cache=cache).logits[0].log_softmax(-1).numpy()


class _RoundedLatents(_RoundedCache):
    """Both parts are rounded as keys are. It serves one whole sequence, and keeps nothing."""

    def update(self, latents, rotary_keys, *arguments, **options):
        return tuple(_RoundedCache(self._to_integers).update(part, part, 0)[0] for part in (latents, rotary_keys))
