"""Write a checkpoint that takes images as two GGUF files, in the way of llama.cpp's converter.

The gguf package gives the tensors' names, wherever the converter leaves that to it.
"""

import json
import re
import shutil

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.dense_gguf import write_dense_gguf
from tests.support.gguf_files import write_file, write_gguf
from tests.support.vision_models import reference_processor

_TEXT_TENSOR = re.compile(
    r"(model\.text_model|model\.language_model|language_model\.model)\.|(language_model\.)?lm_head"
)
_TYPES = {"idefics3": "idefics3", "gemma3": "gemma3", "gemma4": "gemma4v", "gemma4_unified": "gemma4uv"}
_TYPES |= {"mistral3": "pixtral", "qwen3_vl": "qwen3vl_merger", "qwen3_5": "qwen3vl_merger"}
_SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
_UNMAPPED = {
    "visual.merger.linear_fc1": "mm.0",
    "visual.merger.linear_fc2": "mm.2",
    "visual.merger.norm": "v.post_ln",
    "vision_embedder.patch_ln1": "v.patch_norm.1",
    "vision_embedder.patch_ln2": "v.patch_norm.2",
    "vision_embedder.pos_norm": "v.patch_norm.3",
    "vision_embedder.patch_dense": "v.patch_embd",
    "vision_embedder.pos_embedding": "v.position_embd.weight",
}


def write_text_half(folder, path):
    """Write the text model in F32."""
    config, text = json.loads((folder / "config.json").read_text()), path.parent / f"{path.stem}-text"
    shutil.copytree(folder, text)
    tensors = {
        _TEXT_TENSOR.sub(lambda match: "model." if match[1] else "lm_head", name): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if _TEXT_TENSOR.match(name)
    }
    save_file(tensors, text / "model.safetensors")
    settings = config["text_config"]
    is_qwen = config["model_type"] == "qwen3_vl"
    (text / "config.json").write_text(json.dumps(settings | ({"model_type": "qwen3"} if is_qwen else {})))
    if config["model_type"].startswith("gemma4"):
        return write_dense_gguf(text, path)
    if not is_qwen:
        return write_gguf(text, path)
    sections = [*settings["rope_parameters"]["mrope_section"], 0]
    return write_gguf(
        text, path, metadata={"general.architecture": "qwen3vl", "qwen3vl.rope.dimension_sections": sections}
    )


def write_projector(folder, path, types="F32", edit=None):
    """`edit(settings, tensors)` may change both in place."""
    config = json.loads((folder / "config.json").read_text())
    tensors = {
        stored: np.ascontiguousarray(part)
        for name, tensor in load_file(folder / "model.safetensors").items()
        if not _TEXT_TENSOR.match(name)
        for stored, part in _converted(name, np.atleast_1d(tensor), config["vision_config"])
    }
    settings = _settings(config, reference_processor(folder).image_processor)
    if edit:
        edit(settings, tensors)
    return write_file(path, "clip", {f"clip.{key}": value for key, value in settings.items()}, tensors, types)


def _settings(config, processor):
    tower, family = config["vision_config"], config["model_type"]
    vision = {
        "projection_dim": config["text_config"]["hidden_size"],
        "image_size": tower.get("image_size", 224),
        "patch_size": tower["patch_size"],
        "embedding_length": tower.get("hidden_size"),
        "feed_forward_length": tower.get("intermediate_size"),
        "block_count": tower.get("num_hidden_layers", tower.get("depth")),
        "attention.head_count": tower.get("num_attention_heads", tower.get("num_heads")),
        "attention.layer_norm_epsilon": tower.get("layer_norm_eps", 1e-6),
        "image_mean": list(processor.image_mean),
        "image_std": list(processor.image_std),
        "spatial_merge_size": config.get("spatial_merge_size", tower.get("spatial_merge_size")),
    }
    if family == "idefics3":
        vision |= {"projector.scale_factor": config["scale_factor"], "preproc_image_size": processor.size.longest_edge}
    elif family == "gemma3":
        patches = tower["image_size"] // tower["patch_size"]
        vision["projector.scale_factor"] = patches // int(config["mm_tokens_per_image"] ** 0.5)
    elif family.startswith("qwen"):
        deep_layers = tower.get("deepstack_visual_indexes", ())
        vision["is_deepstack_layers"] = [layer in deep_layers for layer in range(tower["depth"])]
        vision |= {"image_min_pixels": processor.size.shortest_edge, "image_max_pixels": processor.size.longest_edge}
    kind = "vision.projector_type" if family.startswith("gemma4") else "projector_type"
    return {f"vision.{key}": value for key, value in vision.items()} | {kind: _TYPES[family], "use_gelu": True}


def _converted(name, tensor, tower):
    if name.endswith("patch_embed.proj.weight"):
        return [("v.patch_embd.weight", tensor[:, :, 0]), ("v.patch_embd.weight.1", tensor[:, :, 1])]
    if "soft_emb_norm" in name:
        tensor = tensor + 1
    elif re.search(r"\.attention\.[qk]_proj", name):
        tensor = (
            tensor.reshape(tower["num_attention_heads"], 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        )
    elif name.endswith("input_proj.weight"):
        tensor = tensor.reshape(len(tensor), tower["patch_size"], tower["patch_size"], 3).transpose(0, 3, 1, 2)
    elif "patch_ln1" in name or name.endswith("patch_dense.weight"):
        tensor = np.concatenate([tensor[..., colour::3] for colour in range(3)], axis=-1)
    elif name.endswith("vision_embedder.pos_embedding"):
        tensor = tensor.swapaxes(0, 1)
    return [(_stored_name(name, tower), tensor)]


def _stored_name(name, tower):
    name = re.sub(r"model\.visual\.(?!deepstack)", "visual.", name).replace(
        "model.vision_embedder.", "vision_embedder."
    )
    if start := next((each for each in _UNMAPPED if name.startswith(each)), None):
        return _UNMAPPED[start] + name.removeprefix(start)
    name = re.sub(r"(?<=merger_list\.)\d", lambda index: str(tower["deepstack_visual_indexes"][int(index[0])]), name)
    name = name.replace("model.vision_tower.encoder.", "vision_model.model.").replace(".linear.weight", ".weight")
    name = name.replace("_weight", ".weight").replace("_table", "_table.weight")
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4).get_name(name, try_suffixes=_SUFFIXES)
