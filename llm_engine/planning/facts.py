"""This module remembers what only Transformers can tell about a checkpoint, since importing it takes seconds."""

import json
from dataclasses import asdict, fields, is_dataclass
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from llm_engine.cache.layout import DType, KVLayout
from llm_engine.checkpoint.files import Checkpoint
from llm_engine.config import DecoderSpec, Rotary
from llm_engine.disk_cache import cached_value
from llm_engine.model_facts import AttentionShape, ModelFacts

# A change to one of these files makes the remembered facts stale.
_READERS = ("planning/describe.py", "planning/probe.py", "families/*.py", "spec/*.py")
# Every stored key hashes the fields up to these. A later field is hashed only where it is not at its default, so that
# adding one leaves the keys of the other models as they are.
_ALWAYS_HASHED_UP_TO: dict[type, str] = {DecoderSpec: "weight_prefix", Rotary: "scale", AttentionShape: "head_dim"}


def model_facts(checkpoint: Checkpoint) -> ModelFacts:
    """Return the checkpoint's facts, from the disk cache if it has seen these files."""

    def compute() -> ModelFacts:
        from llm_engine.planning.describe import describe

        return describe(checkpoint)

    files = [path for pattern in _READERS for path in sorted(Path(__file__).parents[1].glob(pattern))]
    readers = sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    key = [checkpoint.weights_id, checkpoint.settings, repr(checkpoint.tensors), version("transformers"), readers]
    return cached_value("models", key, ModelFacts, compute)


def fingerprint(
    checkpoint: Checkpoint,
    facts: ModelFacts,
    layout: KVLayout,
    weight_dtype: DType,
    arithmetic: str,
    degrees: tuple[int, int] = (1, 1),
    quantizer_version: int | None = None,
) -> str:
    """Return a hash of all that shapes the bits of KV, and nothing else: no path, name or size of pool."""
    if facts.decoder is not None:
        model: object = _hashed(facts.decoder)
    else:
        settings = {name: value for name, value in checkpoint.settings.items() if not name.startswith("_")}
        model = [settings, version("transformers"), version("torch")]
    parts = [checkpoint.weights_id, model, _hashed(facts.attention), layout.dtype, weight_dtype, arithmetic]
    if degrees != (1, 1):
        parts.append(degrees)  # a sum over ranks rounds differently
    if facts.weight_formats:
        parts.append({name: asdict(each) for name, each in facts.weight_formats.items()})
    if layout.int8:
        parts.append("int8 KV")
    if quantizer_version is not None:
        parts.append({"quantizer": quantizer_version})
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _hashed(value: object) -> object:
    """Return a record as plain JSON values, without the later fields that are at their defaults."""
    if isinstance(value, tuple):
        return [_hashed(each) for each in value]
    if not is_dataclass(value):
        return value
    names = [field.name for field in fields(value)]
    last = _ALWAYS_HASHED_UP_TO.get(type(value))
    always = names[: names.index(last) + 1] if last else ()
    return {
        field.name: _hashed(getattr(value, field.name))
        for field in fields(value)
        if field.name in always or getattr(value, field.name) != field.default
    }
