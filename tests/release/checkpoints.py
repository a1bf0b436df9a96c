"""Two tiny checkpoints whose bytes depend on no library and no host, so that their KV keys never change.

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
# powers of four in the first model, and ones in the second.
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
}


def token_ids(count, seed="prompt"):
    return [3 + byte for byte in shake_128(seed.encode()).digest(count)]


def write_checkpoint(model, parent):
    """Writes one of `MODELS` in bfloat16 into a folder below `parent`, and returns that folder."""
    folder, config = parent / model, _COMMON | MODELS[model] | {"model_type": model}
    if not folder.exists():
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        _write_weights(folder / "model.safetensors", config)
        _write_tokenizer(folder)
    return folder


def _shapes(config):
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {"mlp.gate_proj.weight": (inner, hidden), "mlp.up_proj.weight": (inner, hidden)}
    layer["mlp.down_proj.weight"] = (hidden, inner)
    for name, shape in {
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "o": (hidden, queries),
    }.items():
        layer |= {f"self_attn.{name}_proj.weight": shape, f"self_attn.{name}_proj.bias": shape[:1]}
    layer |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    if config["model_type"] == "gemma2":
        layer |= {"pre_feedforward_layernorm.weight": (hidden,), "post_feedforward_layernorm.weight": (hidden,)}
    else:
        layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    shapes = {"model.embed_tokens.weight": (VOCAB_SIZE, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCAB_SIZE, hidden)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _write_weights(path, config):
    """The file is put together here because its SHA-256 is part of every KV key, header and all."""
    header, data = {}, b""
    for name, shape in sorted(_shapes(config).items()):
        noise = np.frombuffer(shake_128(name.encode()).digest(2 * int(np.prod(shape))), "<i2").astype("<f4")
        values = noise / 2**17  # from -0.25 to 0.25
        if name.endswith("norm.weight"):
            values = 2 * values + (config["model_type"] != "gemma2")
        bits = (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [len(data), len(data) + len(bits)]}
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
