"""Tiny checkpoints of the families that take images, as they are published, and what Transformers makes of them."""

import json
import shutil
import sys
from contextlib import ExitStack, closing
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import numpy as np
from PIL import Image

from tests.support import checkpoints
from tests.support.checkpoints import _COMMON, _GATED, _GEMMA3, SPECIAL_TOKENS, VOCAB_SIZE
from tests.support.dense_families import DENSE_FAMILIES
from tests.support.recurrent_families import _TEXT, RECURRENT_FAMILIES

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _smolvlm(name):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    return {
        "config": {
            "text_config": _GATED | {"model_type": "llama"},
            "vision_config": _TOWER | {"image_size": 16},
            "scale_factor": 2,
        },
        "tokens": {"image_token": "<image>"},
        "markers": ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles],
        "placeholder": "<image>",
        "image_processor": _HALVES
        | {
            "image_processor_type": f"{name}ImageProcessor",
            "size": {"longest_edge": 48},
            "max_image_size": {"longest_edge": 16},
            "resample": 1,
        },
        "processor": {"processor_class": f"{name}Processor", "image_seq_len": 4},
    }


def _qwen(text, sections, **tower):
    rope = text.get("rope_parameters", {"rope_type": "default", "rope_theta": 10000.0})
    tower |= {"hidden_size": 32, "intermediate_size": 48, "depth": 3, "num_heads": 2, "patch_size": 4}
    return {
        "config": {
            "text_config": text | {"rope_parameters": rope | {"mrope_section": sections, "mrope_interleaved": True}},
            "vision_config": tower | {"out_hidden_size": 64, "num_position_embeddings": 36},
        },
        "tokens": {
            "image_token": "<|image_pad|>",
            "video_token": "<|video_pad|>",
            "vision_start_token": "<|vision_start|>",
            "vision_end_token": "<|vision_end|>",
        },
        "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
        "image_processor": _HALVES
        | {
            "image_processor_type": "Qwen2VLImageProcessorFast",
            "size": {"shortest_edge": 4 * 8**2, "longest_edge": 40 * 8**2},
            "patch_size": 4,
            "merge_size": 2,
            "temporal_patch_size": 2,
        },
        "processor": {"processor_class": "Qwen3VLProcessor"},
    }


def _gemma4(text, tower, name="Gemma4", **text_changes):
    text = {setting: value for setting, value in DENSE_FAMILIES[text].items() if setting != "family"}
    image_processor = {"image_processor_type": f"{name}ImageProcessor", "patch_size": 4, "max_soft_tokens": 70}
    return {
        "config": {"text_config": text | text_changes, "vision_config": tower | {"pooling_kernel_size": 3}},
        "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"video_token": "<|video|>", "audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        "placeholder": "<|image|>",
        "processor": {"processor_class": f"{name}Processor", "image_processor": image_processor},
    }


_QWEN3 = _GATED | {"head_dim": 32}
_QWEN3_MOE = checkpoints.EXPERT_FAMILIES["qwen3_moe"] | {"head_dim": 32}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
_GEMMA4_UNIFIED = {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70}
VISION_FAMILIES = {
    "idefics3": _smolvlm("Idefics3"),
    "smolvlm": _smolvlm("SmolVLM"),
    "qwen3_vl": _qwen(_QWEN3 | {"num_hidden_layers": 3}, [6, 5, 5], deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe": _qwen(_QWEN3_MOE, [6, 5, 5], deepstack_visual_indexes=[1]),
    "qwen3_5": _qwen(_TEXT | RECURRENT_FAMILIES["qwen3_5"], [2, 1, 1]),
    "qwen3_5_moe": _qwen(_TEXT | RECURRENT_FAMILIES["qwen3_5_moe"], [2, 1, 1]),
    "gemma3": {
        "config": {"text_config": _GEMMA3, "vision_config": _TOWER | {"image_size": 32, "vision_use_head": False}}
        | {"mm_tokens_per_image": 16},
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "placeholder": "<start_of_image>",
        "image_processor": _HALVES
        | {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}, "resample": 2},
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 16},
    },
    # The small Gemma 4 models have per-layer inputs and clipped products. In the large, an image sees all of itself.
    "gemma4": _gemma4("gemma4-e2b", _GEMMA4_TOWER | {"use_clipped_linears": True}),
    "gemma4-26b": _gemma4("gemma4-26b", _GEMMA4_TOWER | {"standardize": True}, use_bidirectional_attention="vision"),
    # As published, its window is wider than an image. Transformers would let a larger image see past the window.
    "gemma4_unified": _gemma4(
        "gemma4-12b", _GEMMA4_UNIFIED, "Gemma4Unified", use_bidirectional_attention="vision", sliding_window=80
    ),
    "mistral3": {
        "config": {
            "text_config": _GATED | {"model_type": "mistral", "head_dim": 16, "sliding_window": None},
            "vision_config": _TOWER | {"model_type": "pixtral", "image_size": 48, "head_dim": 16},
            "tie_word_embeddings": False,
        },
        "tokens": {"image_token": "[IMG]"},
        "markers": ["[IMG_BREAK]", "[IMG_END]"],
        "placeholder": "[IMG]",
        "image_processor": {"image_processor_type": "PixtralImageProcessorFast", "size": {"longest_edge": 48}}
        | {"patch_size": 4},
        "processor": {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2},
    },
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] or [] %}"
    "{% if part['type'] == 'image' %}PLACEHOLDER{% elif part['type'] == 'text' %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PIL_PROCESSORS = {  # by the processor's class: its package, and the package and class of its image processor
    "Idefics3Processor": ("idefics3", "idefics3", "Idefics3"),
    "SmolVLMProcessor": ("smolvlm", "smolvlm", "SmolVLM"),
    "Qwen3VLProcessor": ("qwen3_vl", "qwen2_vl", "Qwen2VL"),
    "Gemma3Processor": ("gemma3", "gemma3", "Gemma3"),
    "Gemma4Processor": ("gemma4", "gemma4", "Gemma4"),
    "Gemma4UnifiedProcessor": ("gemma4_unified", "gemma4", "Gemma4"),
    "PixtralProcessor": ("pixtral", "pixtral", "Pixtral"),
}


def picture(width=40, height=28, seed=0):
    """An RGB image of random colours that change smoothly, so that it still differs from others when it is shrunk."""
    colours = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BILINEAR)


def user_turn(*parts):
    """A user's message, for the references below, of strings and Pillow images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}


@cache
def vision_checkpoint(name="idefics3", dtype="float32", seed=0):
    """A random model of one of `VISION_FAMILIES`. It is shared, so copy it before altering it."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    family, folder = json.loads(json.dumps(VISION_FAMILIES[name])), checkpoints._new_folder(name)
    ids = _save_tokenizer(folder, family)
    settings = family["config"] | {f"{role}_id": ids[token] for role, token in family["tokens"].items()}
    settings |= {"text_config": _COMMON | settings["text_config"], "pad_token_id": 0}
    with torch.random.fork_rng():
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(name.partition("-")[0], **settings))
    with torch.no_grad():
        _randomize(model, torch.Generator().manual_seed(seed))
        model.get_output_embeddings().weight[[*range(len(SPECIAL_TOKENS)), *ids.values()]] *= 0.1
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    _publish_names(folder, name)
    (folder / "processor_config.json").write_text(json.dumps(family["processor"]))
    if "image_processor" in family:
        (folder / "preprocessor_config.json").write_text(json.dumps(family["image_processor"]))
    return folder


def altered_checkpoint(name, target, image_processor=None, tensors=None):
    """Copy a checkpoint, with other settings of its image processor, or with `tensors(stored)` as its tensors."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(vision_checkpoint(name), target)
    if image_processor:
        nested = "image_processor" not in VISION_FAMILIES[name]
        path = target / ("processor_config.json" if nested else "preprocessor_config.json")
        settings = json.loads(path.read_text())
        (settings["image_processor"] if nested else settings).update(image_processor)
        path.write_text(json.dumps(settings))
    if tensors:
        save_file(tensors(load_file(target / "model.safetensors")), target / "model.safetensors", {"format": "pt"})
    return target


@cache
def reference_processor(folder):
    """Transformers' own processor, with its image processor on Pillow, and without those of video and sound."""
    from transformers import AutoTokenizer, ProcessorMixin

    settings = json.loads((folder / "processor_config.json").read_text())
    class_name = settings.pop("processor_class")
    package, image_package, image_class = _PIL_PROCESSORS[class_name]
    images = import_module(f"transformers.models.{image_package}.image_processing_pil_{image_package}")
    module = _without_torchvision(f"{package}.processing_{package}")
    settings["image_processor"] = getattr(images, f"{image_class}ImageProcessorPil").from_pretrained(folder)
    settings["tokenizer"] = tokenizer = AutoTokenizer.from_pretrained(folder)
    template = folder / "chat_template.json"
    settings["chat_template"] = tokenizer.chat_template
    if template.exists():
        settings |= json.loads(template.read_text())
    processor_class = getattr(module, class_name)
    settings |= {name: None for name in processor_class.get_attributes() if name not in settings}
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"))
        if package == "smolvlm":  # It wants this package for the captions of video frames.
            patches.enter_context(mock.patch.object(module, "num2words", str))
        return processor_class(**settings)


@cache
def reference_model(folder):
    import torch
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def reference_inputs(folder, messages):
    """The processor's tensors for a chat, whose image parts are `{"type": "image", "image": PILLOW_IMAGE}`."""
    processor = reference_processor(folder)
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    text = processor.tokenizer.apply_chat_template(
        messages, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
    )
    inputs = dict(processor(images=[images] if images else None, text=[text], return_tensors="pt"))
    if images and type(processor).__name__ == "Gemma4UnifiedProcessor":
        inputs |= _merged_patches(inputs)
    return inputs


def reference_prompt(folder, messages):
    """The token ids of a chat, with the generation prompt."""
    return reference_inputs(folder, messages)["input_ids"][0].tolist()


def reference_logits(folder, messages, answer_ids=()):
    """Float32 [tokens, vocab] for the chat's prompt and these tokens after it."""
    import torch

    inputs = reference_inputs(folder, messages)
    answer = torch.tensor([list(answer_ids)], dtype=torch.long)
    tails = {"input_ids": answer, "attention_mask": torch.ones_like(answer)}
    tails |= dict.fromkeys(("mm_token_type_ids", "token_type_ids"), torch.zeros_like(answer))
    inputs |= {name: torch.cat([inputs[name], tail], dim=1) for name, tail in tails.items() if name in inputs}
    with torch.inference_mode():
        return reference_model(folder)(**inputs, use_cache=False).logits[0].numpy()


def reference_greedy(folder, messages, tokens):
    """So many greedy tokens, without regard to the end token. Each is computed from the whole chat again."""
    answer = []
    for _ in range(tokens):
        answer.append(int(reference_logits(folder, messages, answer)[-1].argmax()))
    return answer


def reference_embeddings(folder, image):
    """Float32 [tokens, planes, hidden_size], as the whole model computes them on its way to the logits."""
    import torch

    with torch.inference_mode():
        output = reference_model(folder).model(**reference_inputs(folder, [user_turn(image)])).image_outputs
    planes = [output.pooler_output, *(output.get("deepstack_features") or ())]
    return torch.stack([each if torch.is_tensor(each) and each.ndim == 2 else each[0] for each in planes], 1).numpy()


def our_embeddings(config, image):
    """The same from our own tower."""
    import torch

    from llm_engine.vision.tower import VisionTower

    vision = config.vision
    with closing(VisionTower(config)) as tower:
        embeddings = torch.frombuffer(bytearray(tower.encode(image, lambda: 2)), dtype=getattr(torch, vision.dtype))
    return embeddings.view(-1, 1 + vision.deep_layers, vision.hidden_size).float().numpy()


def _merged_patches(inputs):
    """Join Gemma 4's patches as the unified model's own image processor does, which cannot run without torchvision."""
    import torch

    patches_merge = _without_torchvision("gemma4_unified.image_processing_gemma4_unified").patches_merge
    pixels, positions = inputs["pixel_values"], inputs["image_position_ids"]
    merged_pixels = pixels.new_zeros(len(pixels), pixels.shape[1] // 9, pixels.shape[2] * 9)
    merged_positions = torch.full((len(pixels), pixels.shape[1] // 9, 2), -1)
    for index, patches in enumerate((positions[..., 0] >= 0).sum(1).tolist()):
        merged = patches_merge(pixels[index, None, :patches], positions[index, None, :patches], patches // 9)
        merged_pixels[index, : patches // 9], merged_positions[index, : patches // 9] = merged
    return {"pixel_values": merged_pixels, "image_position_ids": merged_positions}


def _without_torchvision(module):
    """Import a module of Transformers that imports torchvision, for the parts of it that do not use that."""
    import_module("transformers.image_processing_backends")  # This must see that there is none.
    absent = [] if find_spec("torchvision") else ["torchvision", "torchvision.transforms", "torchvision.transforms.v2"]
    sys.modules.update(dict.fromkeys(absent, mock.MagicMock()))
    try:
        return import_module(f"transformers.models.{module}")
    finally:
        for name in absent:
            del sys.modules[name]


def _randomize(model, generator):
    import torch

    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        owner = model.get_submodule(name.rpartition(".")[0])
        adds_one = float(type(owner).__name__ in ("Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"))
        if name.endswith(("_min", "_max")):
            tensor.copy_((2 + 0.1 * noise) * (1 if name.endswith("_max") else -1))
        elif name.endswith("bias"):
            tensor.copy_(0.3 * noise)
        elif name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 1.2, generator=generator)
        elif name.endswith("A_log"):  # Heads remember for a few tokens, or for hundreds.
            tensor.copy_(torch.linspace(-6, -1, len(tensor)))
        elif name.endswith("_model.norm.weight"):  # as in `tiny_checkpoint`
            tensor.copy_(noise.sign() * (2.5 + 0.5 * noise.abs()) - adds_one)
        elif tensor.ndim == 1:
            is_unscaled = "Gemma4" in type(owner).__name__ and name.endswith(("q_norm.weight", "k_norm.weight"))
            tensor.copy_((1 + 0.25 * noise) * (0.5 if is_unscaled else 1) - adds_one)
        else:
            inputs = tensor[0].numel() if tensor.ndim > 3 else tensor.shape[-1]
            tensor.copy_(1.2 * noise * inputs**-0.5)


def _publish_names(folder, name):
    """Where `save_pretrained` differs from the published checkpoints, follow those."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    if name == "gemma3":
        tower = "vision_tower.vision_model."
        tensors = {key.replace(tower, "vision_tower.").replace("vision_tower.", tower): t for key, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _save_tokenizer(folder, family):
    """Save the tokenizer of `tiny_checkpoint`, with the family's markers as its last tokens. Return their ids."""
    checkpoints._save_tokenizer(folder)
    markers = [*family["tokens"].values(), *family.get("markers", ())]
    ids = {marker: index for index, marker in enumerate(markers, VOCAB_SIZE - len(markers))}
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    words = {word: index for word, index in tokenizer["model"]["vocab"].items() if index not in ids.values()}
    merges = [merge for merge in tokenizer["model"]["merges"] if "".join(merge) in words]
    tokenizer["model"] |= {"vocab": words | ids, "merges": merges}
    tokenizer["added_tokens"] += [tokenizer["added_tokens"][0] | {"id": ids[each], "content": each} for each in ids]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = _TEMPLATE.replace("PLACEHOLDER", family["placeholder"])
    settings["extra_special_tokens"] = family["tokens"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return ids
