"""Checkpoints that the tests build: tiny seeded ones of every family, and a hybrid one of real size."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 384
WINDOW = 8
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
EOS_ID = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WORDS = (
    "the of and to in is that it for on with as was are you this be at have from or one had by not what all we when "
    "your can there an which do how if will up other about out many then so some sky blue why hello world user "
    "assistant system token model light water answer question"
)

_SLIDING, _FULL = "sliding_attention", "full_attention"
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": EOS_ID,
    "pad_token_id": 0,
}
_GATED = {"intermediate_size": 96, "num_key_value_heads": 2}
_GEMMA = _GATED | {"head_dim": 24, "sliding_window": WINDOW, "query_pre_attn_scalar": 20}
_GEMMA3 = _GEMMA | {"num_hidden_layers": 3, "layer_types": [_SLIDING, _SLIDING, _FULL]}

_EXPERTS = _GATED | {"num_experts": 6, "num_experts_per_tok": 2}
EXPERT_FAMILIES = {
    "qwen2_moe": _EXPERTS
    | {
        "moe_intermediate_size": 96,
        "shared_expert_intermediate_size": 96,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
    },
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 96, "norm_topk_prob": True},
    "mixtral": _EXPERTS | {"sliding_window": WINDOW},
    "olmoe": _EXPERTS,
    "gpt_oss": _EXPERTS | {"head_dim": 16, "sliding_window": WINDOW},
}
TUNED_FAMILIES = {
    "llama": _GATED,
    "mistral": _GATED | {"sliding_window": WINDOW},
    # Three window layers to two full ones: the last group is padded.
    "ministral": _GATED
    | {
        "head_dim": 16,
        "sliding_window": WINDOW,
        "num_hidden_layers": 5,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
    },
    "qwen2": _GATED | {"tie_word_embeddings": True},
    "qwen3": _GATED | {"head_dim": 32},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 20.0},
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,  # multimodal
    "qwen2_moe": EXPERT_FAMILIES["qwen2_moe"],
}
FALLBACK_FAMILIES = {
    "gpt2": {},
    "starcoder2": _GATED | {"sliding_window": WINDOW},
}
FAMILIES = TUNED_FAMILIES | FALLBACK_FAMILIES


def tiny_checkpoint(family="llama", dtype="float32", **config_overrides) -> Path:
    """A random model of a Transformers `model_type`, with a tokenizer. It is shared, so copy it before altering it.

    Greedy output depends on the context and never holds a special token. `seed`, `max_shard_size` and
    `fused_experts` are taken besides the config's own settings.
    """
    return _tiny_checkpoint(family, dtype, json.dumps(config_overrides, sort_keys=True))


@cache
def hybrid_checkpoint(window=128) -> Path:
    """SmolLM2-135M's weights, with five window layers to each full one. It equals SmolLM2 inside the window."""
    from llm_engine.checkpoint.source.find import fetch_checkpoint

    source, folder = fetch_checkpoint(SMOLLM2, None, lambda message: None), _new_folder("hybrid")
    config = json.loads((source / "config.json").read_text()) | {
        "model_type": "ministral",
        "architectures": ["MinistralForCausalLM"],
        "head_dim": 64,
        "sliding_window": window,
        "layer_types": ([_SLIDING] * 5 + [_FULL]) * 5,
    }
    (folder / "config.json").write_text(json.dumps(config))
    for path in source.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path.resolve())
    return folder


@cache
def _tiny_checkpoint(family, dtype, overrides_json):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    settings = _COMMON | (EXPERT_FAMILIES | FAMILIES).get(family, {}) | json.loads(overrides_json)
    seed, max_shard_size = settings.pop("seed", 0), settings.pop("max_shard_size", "1GB")
    fused = settings.pop("fused_experts", False)
    if family == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision |= {"image_size": 8, "patch_size": 4}
        settings = {"text_config": settings, "vision_config": vision, "mm_tokens_per_image": 4}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        _randomize(model, torch.Generator().manual_seed(seed), norm_offset=float(family.startswith("gemma")))
    folder = _new_folder(family)
    model.to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size=max_shard_size, save_original_format=not fused
    )
    _save_tokenizer(folder)
    return folder


def _randomize(model, generator, norm_offset):
    import torch

    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.copy_(0.3 * noise)
        elif name.endswith(("model.norm.weight", "ln_f.weight")):
            # Spreads the logits. The signs keep a model with tied embeddings from repeating its input.
            parameter.copy_(noise.sign() * (2.5 + 0.5 * noise.abs()) - norm_offset)
        elif parameter.ndim == 1:
            parameter.copy_(1 + 0.25 * noise - norm_offset)
        else:
            parameter.copy_(1.2 * noise * parameter.shape[-1] ** -0.5)
    model.get_output_embeddings().weight[: len(SPECIAL_TOKENS)] *= 0.1


def _save_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens, merges = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())], []
    for word in _WORDS.split():
        spaced = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}" + word  # how a byte-level vocabulary writes a space
        for end in range(2, len(spaced) + 1):
            if spaced[:end] not in tokens and len(tokens) < VOCAB_SIZE:
                tokens.append(spaced[:end])
                merges.append((spaced[: end - 1], spaced[end - 1]))
    assert len(tokens) == VOCAB_SIZE
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True))
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _new_folder(name):
    folder = Path(tempfile.mkdtemp(prefix=f"checkpoint-{name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
