"""Read a checkpoint as a Llama, let its family correct that, and then check its tensors."""

from dataclasses import replace
from typing import Any

import torch
from transformers import ROPE_INIT_FUNCTIONS, AutoModel, PreTrainedConfig, PreTrainedModel

from llm_engine.checkpoint.files import Checkpoint
from llm_engine.checkpoint.gguf.model import LONG_ROPE_DIVISORS
from llm_engine.checkpoint.safetensors.fused_experts import split_fused_experts
from llm_engine.checkpoint.tensors import TensorHeader
from llm_engine.checkpoint.weights import checkpoint_weights
from llm_engine.families.family import DecoderDraft, Family, NotTuned
from llm_engine.families.table import FAMILIES
from llm_engine.layers.attention.spec import Attention
from llm_engine.layers.graph import Branch, Decoder, LongRope, Rotary, Sublayer
from llm_engine.layers.mlp.spec import MLP
from llm_engine.layers.parts import Activation, Norm, Parameter
from llm_engine.spec.errors import StartError

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_FIXED_ROTARIES = {"default", "linear", "llama3", "yarn", "proportional"}  # Others change with a sequence's length.


def read_decoder(checkpoint: Checkpoint, whole_config: PreTrainedConfig) -> Decoder:
    """Describe the model for our decoder. Raise `NotTuned` if that cannot run it, or `StartError` if nothing can."""
    draft = draft_decoder(checkpoint, whole_config)
    decoder, prefix = draft.decoder, draft.decoder.weight_prefix
    if not checkpoint.gguf:  # its tensors were checked with its header
        _check_tensors(checkpoint, prefix, decoder, draft.skeleton)
    has_head = not decoder.tied_embeddings
    if not has_head and not whole_config.tie_word_embeddings:
        raise StartError(f"{checkpoint.name} has no tensor lm_head.weight; use a checkpoint made for generation")
    if has_head and whole_config.tie_word_embeddings and _head_repeats_embedding(checkpoint, prefix, decoder):
        return replace(decoder, tied_embeddings=True)
    return decoder


def draft_decoder(checkpoint: Checkpoint, whole_config: PreTrainedConfig) -> DecoderDraft:
    """Describe the model from its config, or raise `NotTuned`. The checkpoint need not have its tensors yet."""
    family = FAMILIES.get(whole_config.model_type)
    if family is None:
        raise NotTuned(f"the family {whole_config.model_type}")
    config = whole_config.get_text_config()
    if family.text_models:
        if config.model_type not in family.text_models:
            raise NotTuned(f"the text model {config.model_type}")
        family = FAMILIES[config.model_type]
    for setting in family.unless:
        if getattr(config, setting, None):
            raise NotTuned(f"the setting {setting}")
    layer_types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    if others := set(layer_types) - set(family.layer_types):
        raise NotTuned(f"layers of the type {min(others)}")
    draft = _as_llama(checkpoint, config, family, layer_types)
    for depart in family.departures:
        draft = depart(draft)
    return draft


def _as_llama(checkpoint: Checkpoint, config: PreTrainedConfig, family: Family, layer_types: list[str]) -> DecoderDraft:
    setting = "hidden_activation" if hasattr(type(config), "hidden_activation") else "hidden_act"
    activation = getattr(config, setting, "silu")
    if activation not in _ACTIVATIONS:
        raise NotTuned(f"the activation {activation}")
    with torch.device("meta"):
        skeleton = AutoModel.from_config(config, trust_remote_code=False)
    hidden_size, heads = config.hidden_size, config.num_attention_heads
    mlp_size = getattr(config, "intermediate_size", 0)  # A mixture of experts may have no dense MLP.

    modules = [_attention_of(layer) for layer in skeleton.layers]
    if not any(modules):
        raise NotTuned("a model without attention")
    first_module = next(filter(None, modules))
    if rotates := getattr(skeleton, "rotary_emb", None) is not None:
        layer_rotaries = _rotaries(skeleton, layer_types, checkpoint.gguf.rope_divisors() if checkpoint.gguf else None)
    else:
        layer_rotaries = [Rotary.none(first_module.head_dim)] * len(modules)
    rotaries = tuple(dict.fromkeys(layer_rotaries))
    sublayers = []
    for layer, own_module in enumerate(modules):
        module = own_module or first_module  # A departure replaces a mixer that is not attention.
        attention = Attention(
            layer=layer,
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=heads // module.num_key_value_groups,
            head_dim=getattr(module, "head_dim", 0),  # Latent attention has none.
            scale=module.scaling,
            rotary=rotaries.index(layer_rotaries[layer]),
            window=getattr(module, "sliding_window", None),
        )
        mlp = MLP(mlp_size, _ACTIVATIONS[activation], layer=layer, hidden_size=hidden_size)
        sublayers += [Sublayer((Branch(None, operation),)) for operation in (attention, mlp)]

    anchor = "embed_tokens.weight"
    prefix = next((name.removesuffix(anchor) for name in checkpoint.tensors if name.endswith(anchor)), "model.")
    decoder = Decoder(
        hidden_size=hidden_size,
        vocab_size=config.vocab_size,
        sublayers=tuple(sublayers),
        norm=Norm("norm", hidden_size),
        norm_eps=getattr(config, family.eps_setting),
        rotaries=rotaries,
        tied_embeddings=not any(name.endswith("lm_head.weight") for name in checkpoint.tensors),
        weight_prefix=prefix,
        long_rope=_long_rope(checkpoint, config) if rotates else None,
    )
    draft = DecoderDraft(checkpoint, config, skeleton, decoder)
    return draft.with_norms(("input_layernorm", None), ("post_attention_layernorm", None))


def _attention_of(layer: torch.nn.Module) -> Any:
    """Return a layer's attention under whatever name it has, or None."""
    return next((child for child in layer.children() if hasattr(child, "num_key_value_groups")), None)


def _rotaries(skeleton: PreTrainedModel, layer_types: list[str], divisors: tuple[float, ...] | None) -> list[Rotary]:
    """Return each layer's rotation, exactly as Transformers computes it."""
    embedding = type(skeleton.rotary_emb)(skeleton.config)
    by_type = isinstance(embedding.rope_type, dict)
    rotaries = []
    for layer_type in layer_types:
        if by_type and layer_type not in embedding.rope_type:  # A mixer that is not attention has no rotation.
            layer_type = next(iter(embedding.rope_type))
        rope_type = embedding.rope_type[layer_type] if by_type else embedding.rope_type
        prefix = f"{layer_type}_" if by_type else ""
        frequencies = getattr(embedding, f"{prefix}inv_freq")
        divided = divisors and prefix != "sliding_attention_"
        frequencies = (frequencies / torch.tensor(divisors) if divided else frequencies).tolist()
        if rope_type not in _FIXED_ROTARIES and (rope_type != "longrope" or by_type):
            raise NotTuned(f"{rope_type} rotary scaling")
        rotaries.append(Rotary(tuple(frequencies), float(getattr(embedding, f"{prefix}attention_scaling"))))
    return rotaries


def _long_rope(checkpoint: Checkpoint, config: PreTrainedConfig) -> LongRope | None:
    """Return the rotation that a LongRoPE model takes for sequences past its original context."""
    if config.rope_parameters.get("rope_type") != "longrope":
        return None
    original, tokens = config.rope_parameters["original_max_position_embeddings"], config.max_position_embeddings
    frequencies, scale = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=original + 1)
    if checkpoint.gguf:
        frequencies = frequencies / torch.tensor(checkpoint.gguf.rope_divisors(LONG_ROPE_DIVISORS))
    return LongRope(Rotary(tuple(frequencies.tolist()), float(scale)), tokens) if tokens > original else None


def _check_tensors(checkpoint: Checkpoint, prefix: str, decoder: Decoder, skeleton: PreTrainedModel) -> None:
    """Raise unless the checkpoint holds the decoder's weights, and just those biases that the config calls for."""
    whole = {each.name for each in decoder.weights() if isinstance(each, Parameter)}
    expected = {prefix + (n if n in whole else f"{n}.weight"): shape for n, shape in decoder.shapes().items()}
    biases = {name: TensorHeader("F32", tuple(p.shape)) for name, p in skeleton.named_parameters() if "bias" in name}
    split_fused_experts(biases, skeleton.config.model_type)
    expected |= {prefix + name: each.shape for name, each in biases.items() if name.endswith(".bias")}
    head = expected.pop(f"{prefix}lm_head.weight", ())
    expected |= {name: head for name in checkpoint.tensors if name.endswith("lm_head.weight")}
    for name, shape in expected.items():
        if name not in checkpoint.tensors:
            raise StartError(f"{checkpoint.name} is incomplete: it has no tensor {name}; download it again")
        if (found := checkpoint.tensors[name].shape) != shape:
            raise StartError(
                f"{checkpoint.name} has {name} of the shape {list(found)}, but its config.json describes "
                f"{list(shape)}; use the config that belongs to these weights"
            )
    own_layers = tuple(f"{prefix}layers.{layer}." for layer in range(len(skeleton.layers)))  # A draft layer may follow.
    for name in checkpoint.tensors:
        # Our decoder adds every bias that it finds, whereas Transformers goes by the config.
        # GPTQ writes one for every matrix, and its own kernels add them too.
        is_layer_bias = name.startswith(own_layers) and name.endswith(".bias")
        if is_layer_bias and name not in expected and name.removesuffix(".bias") not in checkpoint.quantized:
            raise NotTuned(f"the tensor {name}, which the config does not call for")


def _head_repeats_embedding(checkpoint: Checkpoint, prefix: str, decoder: Decoder) -> bool:
    assert decoder.head
    weights = checkpoint_weights(checkpoint, prefix)
    head, embedding = (weights.matrix(each.parts[0]) for each in (decoder.head, decoder.embedding))
    return isinstance(head, torch.Tensor) and isinstance(embedding, torch.Tensor) and torch.equal(head, embedding)
