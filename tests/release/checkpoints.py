"""Tiny checkpoints and an adapter whose bytes depend on no library and no host, so that their KV keys never change.

The recorded KV and the goldens belong to exactly these weights and settings. Add a model; never edit one.
"""

import json
from hashlib import shake_128

import numpy as np

VOCAB_SIZE = 259
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "num_hidden_layers": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "attention_bias": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# torch computes the rotary frequencies, and its last bit may depend on the host. With these bases they are exact:
# ones in Gemma 2, and powers of four in the others.
MODELS = {
    "qwen3": {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rope_theta": 65536.0,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
    },
    # No size of this model fills a vector or a panel.
    "gemma2": {
        "hidden_size": 75,
        "intermediate_size": 101,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 22,
        "rope_theta": 1.0,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 37,
        "query_pre_attn_scalar": 16,
        "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 20.0,
    },
    "qwen3_5_text": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 16.0, "partial_rotary_factor": 0.25},
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
        "linear_conv_kernel_dim": 4,
    },
}
# This adapter fits "qwen3", and changes its keys and values.
ADAPTER = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["k_proj", "v_proj"]}


def token_ids(count, seed="prompt"):
    return [3 + byte for byte in shake_128(seed.encode()).digest(count)]


def write_checkpoint(model, parent):
    """Writes one of `MODELS` in bfloat16 into a folder below `parent`, and returns that folder."""
    folder, config = parent / model, _COMMON | MODELS[model] | {"model_type": model}
    if not folder.exists():
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        weights = {name: _weight(model, name, shape) for name, shape in _shapes(config).items()}
        _write_tensors(folder / "model.safetensors", weights)
        _write_tokenizer(folder)
    return folder


def write_adapter(parent):
    """Writes `ADAPTER` as PEFT would into a folder below `parent`, and returns that folder."""
    folder, base, rank = parent / "adapter", _shapes(_COMMON | MODELS["qwen3"] | {"model_type": "qwen3"}), ADAPTER["r"]
    factors = {}
    for name, shape in base.items():
        module = name.removesuffix(".weight")
        if module.endswith(tuple(ADAPTER["target_modules"])):
            factors[f"base_model.model.{module}.lora_A.weight"] = rank, shape[1]
            factors[f"base_model.model.{module}.lora_B.weight"] = shape[0], rank
    if not folder.exists():
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(ADAPTER))
        _write_tensors(folder / "adapter_model.safetensors", {name: _noise(name, factors[name]) for name in factors})
    return folder


def _shapes(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    common = {"mlp.gate_proj.weight": (inner, hidden), "mlp.up_proj.weight": (inner, hidden)}
    common["mlp.down_proj.weight"] = (hidden, inner)
    common |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    if config["model_type"] == "gemma2":
        common |= {"pre_feedforward_layernorm.weight": (hidden,), "post_feedforward_layernorm.weight": (hidden,)}
    shapes = {"model.embed_tokens.weight": (VOCAB_SIZE, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCAB_SIZE, hidden)
    for index, kind in enumerate(config.get("layer_types", ["full_attention"] * config["num_hidden_layers"])):
        mixer = _gated_delta_shapes(config) if kind == "linear_attention" else _attention_shapes(config)
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in (common | mixer).items()}
    return shapes


def _attention_shapes(config):
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    gates = queries if config["model_type"] == "qwen3_5_text" else 0
    matrices = {"q": (queries + gates, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    shapes = {}
    for name, shape in matrices.items():
        shapes |= {f"self_attn.{name}_proj.weight": shape, f"self_attn.{name}_proj.bias": shape[:1]}
    if config["model_type"] != "gemma2":
        shapes |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    return shapes


def _gated_delta_shapes(config):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    shapes = {
        "in_proj_qkv.weight": (channels, hidden),
        "in_proj_z.weight": (values, hidden),
        "in_proj_a.weight": (heads, hidden),
        "in_proj_b.weight": (heads, hidden),
        "conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (config["linear_value_head_dim"],),
        "out_proj.weight": (hidden, values),
    }
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def _noise(name, shape):
    """Returns values from -0.25 to 0.25 that follow from the name."""
    integers = np.frombuffer(shake_128(name.encode()).digest(2 * int(np.prod(shape))), "<i2")
    return integers.astype("<f4").reshape(shape) / 2**17


def _weight(model, name, shape):
    if not name.endswith("norm.weight"):
        return _noise(name, shape)
    adds_one_itself = model != "qwen3" and "linear_attn" not in name
    return 2 * _noise(name, shape) + (0 if adds_one_itself else 1)


def _write_tensors(path, tensors):
    """The file is put together here because its SHA-256 is part of every KV key, header and all."""
    header, data = {}, b""
    for name, values in sorted(tensors.items()):
        bits = (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        header[name] = {"dtype": "BF16", "shape": values.shape, "data_offsets": [len(data), len(data) + len(bits)]}
        data += bits
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokens = [*special.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ reasoning_effort }}{% for each in messages %}<s>{{ each.role }}: {{ each.content }}</s>{% endfor %}"
    settings = special | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
