"""The fingerprint: a hash of all that shapes the bits of KV, and of nothing else. It is part of every stored key.

Version 1 hashes the JSON of a list of terms. Their names are the strings here and in each operation's `terms`, so
renaming a Python field changes no key. A new term is left out where it has its usual value, which keeps the keys of
all other models. Any other change is a new version, under which no stored KV is a hit.
"""

import json
from hashlib import sha256
from importlib.metadata import version

from llm_engine.cache.layout import KVLayout
from llm_engine.checkpoint.files import Checkpoint
from llm_engine.layers.graph import Decoder, Rotary
from llm_engine.layers.operation import Terms, unless
from llm_engine.model_facts import ModelFacts
from llm_engine.spec.formats import DType, WeightFormat


def fingerprint(
    checkpoint: Checkpoint,
    facts: ModelFacts,
    layout: KVLayout,
    weight_dtype: DType,
    arithmetic: str,
    degrees: tuple[int, int] = (1, 1),
    quantizer_version: int | None = None,
) -> str:
    cache = _cache_terms(layout, facts.query_heads)
    if facts.decoder is None:
        settings = {name: value for name, value in checkpoint.settings.items() if not name.startswith("_")}
        model: object = [settings, version("transformers"), version("torch")]
    else:
        model = terms = _decoder_terms(facts.decoder)
        if layout.state:
            cache["state"] = {"layers": len(layout.state), **terms.pop("state")}
    parts = [checkpoint.weights_id, model, cache, layout.dtype, weight_dtype, arithmetic]
    if degrees != (1, 1):
        parts.append(degrees)  # A sum over ranks rounds differently.
    if facts.weight_formats:
        parts.append({name: _format_terms(each) for name, each in facts.weight_formats.items()})
    if layout.int8:
        parts.append("int8 KV")
    if quantizer_version is not None:
        parts.append({"quantizer": quantizer_version})
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _decoder_terms(decoder: Decoder) -> Terms:
    terms: Terms = {
        "hidden_size": decoder.hidden_size,
        "heads": decoder.query_heads,
        "norm_eps": decoder.norm_eps,
        "norm_offset": decoder.norm_offset,
        "rotaries": [_rotary_terms(each) for each in decoder.rotaries],
        "embedding_scale": decoder.embedding_scale,
        "logit_softcap": decoder.logit_softcap,
        "tied_embeddings": decoder.tied_embeddings,
        "weight_prefix": decoder.weight_prefix,
        "logit_scale": unless(1.0, decoder.logit_scale),
        "input_norms": unless(True, any(branch.input_norm for branch in decoder.branches)),
        "sandwich_norms": any(branch.output_norm for branch in decoder.branches),
        "layer_scalars": unless(False, any(sublayer.factor for sublayer in decoder.sublayers)),
    }
    if long_rope := decoder.long_rope:
        terms["long_rope"] = {"rotary": _rotary_terms(long_rope.rotary), "tokens": long_rope.tokens}
    for sublayer in decoder.sublayers:
        _merge(terms, {"residual_scale": unless(1.0, sublayer.scale)})
    for operation in (*decoder.preludes, *decoder.operations):
        _merge(terms, operation.terms)
    return {"attention_softcap": None, "logit_softcap": None} | _written(terms)  # Version 1 always writes these two.


def _rotary_terms(rotary: Rotary) -> Terms:
    return {"inverse_frequencies": rotary.inverse_frequencies, "scale": rotary.scale}


def _cache_terms(layout: KVLayout, query_heads: int) -> Terms:
    page = layout.page
    terms: Terms = {
        "layer_windows": [kv.window for kv in layout.kv.values()],
        "heads": query_heads,
        "kv_heads": page.kv_heads,
        "head_dim": page.head_dim,
    }
    for kv in layout.kv.values():
        if (kv.kv_heads, kv.head_dim) != (page.kv_heads, page.head_dim):
            _merge(terms, {"wide": {"head_dim": kv.head_dim, "spans": unless(1, page.kv_heads // kv.kv_heads)}})
    return _written(terms)


def _format_terms(stored: WeightFormat) -> Terms:
    return {
        "bits": stored.bits,
        "block": stored.block,
        "zero": stored.zero,
        "levels": stored.levels,
        "scale_dtype": stored.scale_dtype,
        "offsets": stored.offsets,
        "sub_block": stored.sub_block,
        "scale_multipliers": stored.scale_multipliers,
        "offset_multipliers": stored.offset_multipliers,
        "nibble_multipliers": stored.nibble_multipliers,
        "permuted": stored.permuted,
    } | _written({"fp8_multipliers": unless(False, stored.fp8_multipliers)})


def _merge(terms: Terms, more: Terms) -> None:
    """Add one layer's terms. Lists are joined, and all other values must agree with those of the other layers."""
    for name, value in more.items():
        if isinstance(value, dict):
            _merge(terms.setdefault(name, {}), value)
        elif isinstance(value, list):
            terms[name] = terms.get(name, []) + value
        elif terms.setdefault(name, value) != value:
            raise ValueError(f"the layers differ in {name}, so each must give it as a list")


def _written(terms: Terms) -> Terms:
    """Leave out the terms that are None or empty."""
    terms = {name: _written(value) if isinstance(value, dict) else value for name, value in terms.items()}
    return {name: value for name, value in terms.items() if value not in (None, [], {})}
