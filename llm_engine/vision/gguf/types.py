"""The types of projector that llama.cpp's converter writes for our families."""

from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from llm_engine.checkpoint.gguf.header import read_header
from llm_engine.checkpoint.gguf.metadata import Count, Metadata
from llm_engine.vision.families.family import CannotSee
from llm_engine.vision.gguf.files import TextHalf
from llm_engine.vision.gguf.projector import Projector, Read, Settings

_QWEN_PIXELS = (2**16, 2**24)  # the least and the most, as in every published processor of Qwen3-VL and Qwen3.5
_TEXT_SIZES = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps")


class _Siglip(Projector):
    block_names: ClassVar[dict[str, str]] = {
        "layer_norm1": "ln1",
        "layer_norm2": "ln2",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.out_proj": "attn_out",
        "mlp.fc1": "ffn_up",
        "mlp.fc2": "ffn_down",
    }

    def stored_name(self, name: str) -> str:
        stored, (outputs, inputs) = super().stored_name(name), self.stored_shape("v.blk.0.ffn_up.weight")
        if outputs >= inputs:
            return stored
        # The first files of these families have the names of the MLP's two matrices exchanged.
        return stored.replace("ffn_up", "ffn_down") if "ffn_up" in stored else stored.replace("ffn_down", "ffn_up")

    def encoder_settings(self) -> Settings:
        return super().encoder_settings() | {"image_size": self.image_size, "layer_norm_eps": self.norm_eps}


class _Idefics3(_Siglip):
    architectures = ("llama",)
    names: ClassVar[dict[str, str]] = {
        "vision_model.embeddings.patch_embedding": "v.patch_embd",
        "vision_model.embeddings.position_embedding": "v.position_embd",
        "vision_model.post_layernorm": "v.post_ln",
        "connector.modality_projection.proj": "mm.model.fc",
    }

    def model_settings(self, text: Settings, half: TextHalf) -> Settings:
        scale_factor = self.hparams.get("projector.scale_factor", Count)
        return {"model_type": "idefics3", "vision_config": self.encoder_settings(), "scale_factor": scale_factor}

    def processor_settings(self) -> Settings:
        longest_edge = self.hparams.get("preproc_image_size", Count, 4 * self.image_size)
        sizes = {"size": {"longest_edge": longest_edge}, "max_image_size": {"longest_edge": self.image_size}}
        return self.normalization() | sizes


class _Gemma3(_Siglip):
    architectures = ("gemma3",)
    names: ClassVar[dict[str, str]] = {
        "vision_tower.embeddings.patch_embedding": "v.patch_embd",
        "vision_tower.embeddings.position_embedding": "v.position_embd",
        "vision_tower.post_layernorm": "v.post_ln",
        "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
        "multi_modal_projector.mm_soft_emb_norm": "mm.soft_emb_norm",
    }

    def model_settings(self, text: Settings, half: TextHalf) -> Settings:
        side = self.image_size // self.patch_size // self.hparams.get("projector.scale_factor", Count, 4)
        return {"model_type": "gemma3", "vision_config": self.encoder_settings(), "mm_tokens_per_image": side**2}

    def processor_settings(self) -> Settings:
        return self.normalization() | {"size": {"height": self.image_size, "width": self.image_size}}

    def convert(self, name: str, read: Read) -> Tensor:
        tensor = super().convert(name, read)
        return tensor - 1 if "soft_emb_norm" in name else tensor  # Transformers' module adds the 1 itself.


class _Gemma4(Projector):
    architectures = ("gemma4",)
    names: ClassVar[dict[str, str]] = {
        "vision_tower.patch_embedder.input_proj": "v.patch_embd",
        "vision_tower.patch_embedder.position_embedding_table": "v.position_embd.weight",
        "vision_tower.std_bias": "v.std_bias",
        "vision_tower.std_scale": "v.std_scale",
        "embed_vision.embedding_projection": "mm.input_projection",
    }
    block_names: ClassVar[dict[str, str]] = {
        "input_layernorm": "ln1",
        "post_attention_layernorm": "attn_post_norm",
        "pre_feedforward_layernorm": "ln2",
        "post_feedforward_layernorm": "ffn_post_norm",
        "self_attn.o_proj": "attn_out",
        **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
        **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
        **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
    }
    model_type = "gemma4"

    def model_settings(self, text: Settings, half: TextHalf) -> Settings:
        # No file says so, but only the small models, which have per-layer inputs, attend to an image causally.
        bidirectional = None if text.get("hidden_size_per_layer_input") else "vision"
        return {
            "model_type": self.model_type,
            "text_config": {"use_bidirectional_attention": bidirectional},
            "vision_config": self.tower_settings() | self.processor_settings() | {"rms_norm_eps": self.norm_eps},
        }

    def tower_settings(self) -> Settings:
        (head_dim,) = self.stored_shape("v.blk.0.attn_k_norm.weight")
        return self.encoder_settings() | {
            "head_dim": head_dim,
            "num_key_value_heads": self.stored_shape("v.blk.0.attn_k.weight")[0] // head_dim,
            "position_embedding_size": self.stored_shape("v.position_embd.weight")[1],
            "use_clipped_linears": "v.blk.0.attn_q.input_max" in self.tensors,
            "standardize": "v.std_bias" in self.tensors,
        }

    def processor_settings(self) -> Settings:
        pooling_kernel_size = self.hparams.get("projector.scale_factor", Count, 3)
        return {"patch_size": self.patch_size, "pooling_kernel_size": pooling_kernel_size}

    def convert(self, name: str, read: Read) -> Tensor:
        tensor = super().convert(name, read)
        if name.endswith(("_min", "_max")):
            return tensor.squeeze(0)
        return _channels_last(tensor.flatten(1)) if name.endswith("input_proj.weight") else tensor


class _Gemma4Unified(_Gemma4):
    names: ClassVar[dict[str, str]] = {
        "embed_vision.patch_ln1": "v.patch_norm.1",
        "embed_vision.patch_dense": "v.patch_embd",
        "embed_vision.patch_ln2": "v.patch_norm.2",
        "embed_vision.pos_embedding": "v.position_embd.weight",
        "embed_vision.pos_norm": "v.patch_norm.3",
        "embed_vision.multimodal_embedder.embedding_projection": "mm.input_projection",
    }
    model_type = "gemma4_unified"

    def tower_settings(self) -> Settings:
        _, positions, size = self.stored_shape("v.position_embd.weight")
        return {"mm_posemb_size": positions, "mm_embed_dim": size, "output_proj_dims": size}

    def convert(self, name: str, read: Read) -> Tensor:
        tensor = super().convert(name, read)
        if name.endswith("pos_embedding"):
            return tensor.transpose(0, 1)
        return _channels_last(tensor) if "patch_ln1" in name or name.endswith("patch_dense.weight") else tensor


class _Pixtral(Projector):
    architectures = ("llama", "mistral3", "mistral4")
    names: ClassVar[dict[str, str]] = {
        "vision_tower.patch_conv": "v.patch_embd",
        "vision_tower.ln_pre": "v.pre_ln",
        "multi_modal_projector.norm": "mm.input_norm",
        "multi_modal_projector.patch_merger.merging_layer": "mm.patch_merger",
        "multi_modal_projector.linear_1": "mm.1",
        "multi_modal_projector.linear_2": "mm.2",
    }
    block_names: ClassVar[dict[str, str]] = {
        "attention_norm": "ln1",
        "ffn_norm": "ln2",
        "attention.o_proj": "attn_out",
        **{f"attention.{each}_proj": f"attn_{each}" for each in "qkv"},
        **{f"feed_forward.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
    }

    def model_settings(self, text: Settings, half: TextHalf) -> Settings:
        activation = "silu" if self.clip.get("use_silu", bool, False) else "gelu"
        return {
            "model_type": "mistral3",
            "vision_config": self.encoder_settings() | {"image_size": self.image_size, "hidden_act": activation},
            "spatial_merge_size": self.hparams.get("spatial_merge_size", Count, 1),
            "multimodal_projector_bias": "mm.1.bias" in self.tensors,
        }

    def processor_settings(self) -> Settings:
        return self.normalization() | {"size": {"longest_edge": self.image_size}}

    def convert(self, name: str, read: Read) -> Tensor:
        tensor = super().convert(name, read)
        if not name.endswith(("q_proj.weight", "k_proj.weight")):
            return tensor
        heads = self.hparams.get("attention.head_count", Count)
        return tensor.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)  # The file alternates a head's halves.


class _Qwen3VL(Projector):
    architectures = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
    names: ClassVar[dict[str, str]] = {
        "visual.patch_embed.proj": "v.patch_embd",
        "visual.pos_embed": "v.position_embd",
        "visual.merger.norm": "v.post_ln",
        "visual.merger.linear_fc1": "mm.0",
        "visual.merger.linear_fc2": "mm.2",
    }
    block_names: ClassVar[dict[str, str]] = {
        "norm1": "ln1",
        "norm2": "ln2",
        "attn.qkv": "attn_qkv",
        "attn.proj": "attn_out",
        "mlp.linear_fc1": "ffn_up",
        "mlp.linear_fc2": "ffn_down",
    }

    @property
    def deep_layers(self) -> list[int]:
        return [
            layer for layer, is_deep in enumerate(self.hparams.get("is_deepstack_layers", list[bool], [])) if is_deep
        ]

    @property
    def merge_size(self) -> int:
        return self.hparams.get("spatial_merge_size", Count, 2)

    def model_settings(self, text: Settings, half: TextHalf) -> Settings:
        if len(half.rotary_sections) < 3:
            raise CannotSee("its file has no rope.dimension_sections")
        tower = self.encoder_settings()
        tower["depth"], tower["num_heads"] = tower.pop("num_hidden_layers"), tower.pop("num_attention_heads")
        tower |= {
            "spatial_merge_size": self.merge_size,
            "out_hidden_size": text["hidden_size"],
            "num_position_embeddings": self.stored_shape("v.position_embd.weight")[0],
            "deepstack_visual_indexes": self.deep_layers,
        }
        sections = half.rotary_sections[:3]
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}  # Only its layout is read.
        return {
            "model_type": "qwen3_5" if half.architecture.startswith("qwen35") else "qwen3_vl",
            "text_config": {"rope_parameters": rope | {"partial_rotary_factor": 2 * sum(sections) / text["head_dim"]}},
            "vision_config": tower,
        }

    def processor_settings(self) -> Settings:
        least = self.hparams.get("image_min_pixels", Count, _QWEN_PIXELS[0])
        size = {"shortest_edge": least, "longest_edge": self.hparams.get("image_max_pixels", Count, _QWEN_PIXELS[1])}
        return self.normalization() | {"size": size, "patch_size": self.patch_size, "merge_size": self.merge_size}

    def stored_name(self, name: str) -> str:
        if not name.startswith("visual.deepstack_merger_list."):
            return super().stored_name(name)
        index, rest = name.split(".", 3)[2:]
        return f"v.deepstack.{self.deep_layers[int(index)]}.{rest.removeprefix('linear_')}"

    def convert(self, name: str, read: Read) -> Tensor:
        if name == "visual.patch_embed.proj.weight":  # The file has a kernel for each of the two frames.
            return torch.stack([read("v.patch_embd.weight"), read("v.patch_embd.weight.1")], dim=2)
        return super().convert(name, read)


_TYPES: dict[str, type[Projector]] = {
    "idefics3": _Idefics3,
    "gemma3": _Gemma3,
    "gemma4v": _Gemma4,
    "gemma4uv": _Gemma4Unified,
    "pixtral": _Pixtral,
    "qwen3vl_merger": _Qwen3VL,
}


def open_projector(path: Path) -> Projector:
    """Read a projector's header. Raise `CannotSee` for another type, and `StartError` if it is damaged."""
    header = read_header(path, path.name)
    clip = Metadata(path.name, header.metadata).under("clip")
    kind = clip.get("vision.projector_type", str, None) or clip.get("projector_type", str, "none")
    if kind not in _TYPES:
        raise CannotSee(f"{path.name} has the projector type {kind!r:.40}, which is not supported")
    return _TYPES[kind](path, header)


def whole_settings(projector: Projector, text: Settings, half: TextHalf) -> Settings:
    """Return as much of a whole model's config.json as its tower reads. Raise `CannotSee` if the files do not match."""
    if half.architecture not in projector.architectures or (
        projector.hparams.get("projection_dim", Count, text["hidden_size"]) != text["hidden_size"]
    ):
        raise CannotSee(f"{projector.clip.name} belongs to another model")
    settings = projector.model_settings(text, half)
    return settings | {"text_config": {name: text[name] for name in _TEXT_SIZES} | settings.get("text_config", {})}


def _channels_last(tensor: Tensor) -> Tensor:
    """Reorder the last axis, which holds the pixels of a patch, from one colour after another to pixel by pixel."""
    return tensor.unflatten(-1, (3, -1)).mT.flatten(-2)
