"""Read a checkpoint with Transformers, and choose our decoder, the fallback or a refusal."""

import re
from dataclasses import replace
from math import prod

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig
from transformers import __version__ as transformers_version

from llm_engine.backends.encoder import load_encoder
from llm_engine.backends.transformers import load_config
from llm_engine.checkpoint.files import Checkpoint
from llm_engine.checkpoint.tensors import FLOAT_DTYPES, TensorHeader, decoder_name
from llm_engine.families.family import NotTuned
from llm_engine.families.read import draft_decoder, read_decoder
from llm_engine.families.table import FAMILIES
from llm_engine.model_facts import ENCODERS, ModelFacts
from llm_engine.planning.machine import free_memory_bytes
from llm_engine.planning.probe import probe_attention, probe_without_weights
from llm_engine.planning.sizing import check_weights_fit
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import DTYPE_BYTES, DType

_STATEFUL_LAYERS = {"linear_attention", "conv", "recurrent", "hybrid", "hybrid_sliding"}
_DROPPED_POSITIONS = ("relative_key", "relative_key_query", "alibi", "rotary")  # Transformers ignores the setting.
_UNSTATED_CONTEXT_TOKENS = 2048
_WEIGHT = re.compile(r"(weight[^.]*|_blocks)$")


def describe(checkpoint: Checkpoint, has_weights: bool = True) -> ModelFacts:
    """Return the facts of a checkpoint, or raise `StartError` if it cannot run.

    Before its weights are downloaded, the facts are what its config tells, and the sizes are 0.
    """
    try:
        _check_code(checkpoint)
        if checkpoint.is_encoder:
            return _describe_encoder(checkpoint, has_weights)
        config = _checked_config(checkpoint)
        text = config.get_text_config()
        try:
            decoder = read_decoder(checkpoint, config) if has_weights else draft_decoder(checkpoint, config).decoder
            reason, heads, caches = None, decoder.query_heads, decoder.caches
        except NotTuned as error:
            _check_fallback(checkpoint, config, error)
            decoder, reason, heads, caches = None, str(error), 1, ()
        context_tokens, notes = _context(text)
        notes = () if decoder and decoder.long_rope else notes  # The planner says which of its rotations is taken.
        facts = ModelFacts(decoder, reason, heads, caches, text.vocab_size, context_tokens, 0, "float32", notes)
        return _with_weights(checkpoint, facts) if has_weights else facts
    except StartError:
        raise
    except Exception as error:  # Transformers rejects a config with errors of many types
        detail = " ".join(str(error).split())[:300]
        raise StartError(
            f"Transformers cannot run {checkpoint.name} ({type(error).__name__}: {detail}); check its config.json"
        ) from error


def _describe_encoder(checkpoint: Checkpoint, has_weights: bool) -> ModelFacts:
    """Return an encoder's facts. Loading its weights shows whether they are complete."""
    name, settings = checkpoint.name, checkpoint.settings
    if settings.get("quantization_config") or checkpoint.quantized:
        raise StartError(f"{name} is a quantised encoder, which is not supported; use its float checkpoint")
    if (positions := settings.get("position_embedding_type")) in _DROPPED_POSITIONS:
        raise StartError(f"{name} has {positions} positions, which Transformers does not compute; use another model")
    config = load_config(settings)
    facts = ModelFacts(None, ENCODERS, 1, (), config.vocab_size, config.max_position_embeddings, 0, "float32", ())
    if not has_weights:
        return facts
    dtype = _stored_dtype(name, checkpoint.tensors)
    stored_bytes = sum(prod(header.shape) for header in checkpoint.tensors.values()) * DTYPE_BYTES[dtype]
    check_weights_fit(name, stored_bytes, free_memory_bytes())
    model = load_encoder(checkpoint, dtype)
    # RoBERTa and its like number their positions from after the padding token's id.
    padding_row = getattr(getattr(model.base_model.embeddings, "position_embeddings", None), "padding_idx", None)
    context_tokens = facts.context_tokens - (0 if padding_row is None else padding_row + 1)
    return replace(facts, context_tokens=context_tokens, parameters=model.num_parameters(), stored_dtype=dtype)


def _check_code(checkpoint: Checkpoint) -> None:
    """Refuse a model that pools if it names code of its own, since Transformers' would give other results."""
    if checkpoint.pooling:
        own_class = "AutoModelForSequenceClassification" if checkpoint.pooling.head == "classifier" else "AutoModel"
        if checkpoint.is_headless and own_class in (checkpoint.settings.get("auto_map") or ()):
            verb = "reranks" if checkpoint.pooling.head else "embeds"
            raise StartError(
                f"{checkpoint.name} {verb} with remote code, which is never run; use a model that Transformers includes"
            )


def _with_weights(checkpoint: Checkpoint, facts: ModelFacts) -> ModelFacts:
    """Add what the tensors tell: their size, type and formats, and for the fallback the shape of its attention."""
    decoder = facts.decoder
    prefix = decoder.weight_prefix if decoder else ""
    tied = decoder is not None and decoder.tied_embeddings
    tensors = {
        name: header
        for name, header in checkpoint.tensors.items()
        if (not tied if name.endswith("lm_head.weight") else name.startswith(prefix))
    }
    dtype = _gguf_dtype(tensors) if checkpoint.gguf else _stored_dtype(checkpoint.name, tensors)
    matrices = [each for each in tensors.values() if len(each.shape) == 2 and not each.format]
    facts = replace(facts, needs_float32=any(FLOAT_DTYPES.get(each.dtype, dtype) != dtype for each in matrices))
    parameters = sum(prod(header.shape) for header in tensors.values())
    if decoder is None:
        check_weights_fit(checkpoint.name, parameters * DTYPE_BYTES[dtype], free_memory_bytes())
        heads, caches = probe_attention(checkpoint, dtype, str(facts.fallback_reason))
        facts = replace(facts, query_heads=heads, caches=caches)
    formats = {decoder_name(name, prefix): header.format for name, header in tensors.items() if header.format}
    return replace(facts, parameters=parameters, stored_dtype=dtype, weight_formats=formats)


def _checked_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    name, model_type = checkpoint.name, checkpoint.settings.get("model_type")
    if model_type not in CONFIG_MAPPING:
        if "auto_map" in checkpoint.settings:
            raise StartError(f"{name} needs remote code, which is never run; use a model that Transformers includes")
        raise StartError(
            f"{name} has the model_type {model_type!r}, which Transformers {transformers_version} does not know; "
            "check config.json or upgrade Transformers"
        )
    config = load_config(checkpoint.settings)
    if getattr(config, "is_encoder_decoder", False):
        raise StartError(f"{name} is an encoder-decoder model, which is not supported; use a decoder-only model")
    if model_type not in FAMILIES and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        if type(config.get_text_config()) in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise StartError(
                f"{name} ({model_type}) is a multimodal model, and its family's text model cannot be served alone; "
                "use a text-only checkpoint"
            )
        raise StartError(f"{name} ({model_type}) is not a causal language model; use a decoder-only model")
    if getattr(config.get_text_config(), "is_causal", True) is False:
        raise StartError(f"{name} attends in both directions, which paged attention cannot do; use a causal model")
    return config


def _check_fallback(checkpoint: Checkpoint, config: PreTrainedConfig, error: NotTuned) -> None:
    """Refuse a model that the tuned decoder does not cover, if Transformers' own code cannot serve it either."""
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise StartError(
            f"the tuned decoder does not cover {error}, and nothing else runs {checkpoint.name}"
        ) from error
    if _STATEFUL_LAYERS.intersection(layer_types):
        raise StartError(
            f"{checkpoint.name} has state-space or recurrent layers, which only the tuned decoder supports, and "
            f"that does not cover {error}; use a family that it lists, or a model with attention only"
        ) from error
    if checkpoint.settings.get("quantization_config") or checkpoint.quantized or checkpoint.gguf:
        kind = "a GGUF file" if checkpoint.gguf else "quantised"
        raise StartError(
            f"{checkpoint.name} is {kind}, which only the tuned decoder supports, and that does not cover "
            f"{error}; use its 16-bit safetensors checkpoint"
        ) from error
    probe_without_weights(checkpoint, config, str(error))


def _gguf_dtype(tensors: dict[str, TensorHeader]) -> DType:
    # Norms, routers and convolutions are F32 whatever type they had, so that says nothing unless all tensors are.
    kinds = {each.dtype for each in tensors.values()} - {"F32"}
    if not kinds:
        return "float32"
    return "float16" if kinds & FLOAT_DTYPES.keys() == {"F16"} else "bfloat16"


def _stored_dtype(model: str, tensors: dict[str, TensorHeader]) -> DType:
    # Vectors stay in float32, and old checkpoints hold their causal masks as tensors of four dimensions.
    matrices = {name: each.dtype for name, each in tensors.items() if len(each.shape) in (2, 3) and not each.format}
    # Nemotron-H and DeepSeek keep their routers in float32, whatever the type of their other weights.
    matrices = {name: kind for name, kind in matrices.items() if kind != "F32" or not name.endswith(".gate.weight")}
    # Trainers leave integer buffers behind, such as masks and positions.
    kinds = {"F32" if kind == "F64" else kind for name, kind in matrices.items() if "F" in kind or _WEIGHT.search(name)}
    if not kinds and any(each.format for each in tensors.values()):
        return "bfloat16"  # no model's activations overflow it
    if unknown := kinds - FLOAT_DTYPES.keys():
        raise StartError(
            f"{model} has weights of the type {min(unknown)}, but its config.json does not say how they are quantised; "
            "use a checkpoint with a quantization_config, or a 16-bit one"
        )
    return FLOAT_DTYPES[kinds.pop()] if len(kinds) == 1 else "float32"


def _context(config: PreTrainedConfig) -> tuple[int, tuple[str, ...]]:
    """Return the longest sequence that the model can take, and what the user should know about it."""
    stated = getattr(config, "max_position_embeddings", None)
    if not stated:
        return _UNSTATED_CONTEXT_TOKENS, (f"The model states no context; {_UNSTATED_CONTEXT_TOKENS:,} is assumed.",)
    rope = getattr(config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") or stated
    if rope.get("rope_type") == "yarn":
        return max(stated, int(original * (rope.get("factor") or 1))), ()
    if rope.get("rope_type") == "longrope" and original < stated:
        note = f"The context is {original:,} tokens: past that, LongRoPE changes the keys that are already cached."
        return original, (note,)
    return stated, ()
