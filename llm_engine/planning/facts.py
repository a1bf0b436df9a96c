"""This module remembers what only Transformers can tell about a checkpoint, since importing it takes seconds."""

import json
from dataclasses import asdict
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from llm_engine.checkpoint.files import Checkpoint
from llm_engine.disk_cache import cached_value
from llm_engine.spec.facts import ModelFacts
from llm_engine.spec.layout import DType, KVLayout

_READERS = (
    "describe.py",
    "../models/families.py",
    "probe.py",
    "../spec/decoder.py",
)  # a change to one makes remembered facts stale


def model_facts(checkpoint: Checkpoint) -> ModelFacts:
    """Return the checkpoint's facts, from the disk cache if it has seen these files."""

    def compute() -> ModelFacts:
        from llm_engine.planning.describe import describe

        return describe(checkpoint)

    readers = sha256(b"".join((Path(__file__).parent / name).read_bytes() for name in _READERS)).hexdigest()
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
        model: object = asdict(facts.decoder)
    else:
        settings = {name: value for name, value in checkpoint.settings.items() if not name.startswith("_")}
        model = [settings, version("transformers"), version("torch")]
    parts = [checkpoint.weights_id, model, asdict(facts.attention), layout.dtype, weight_dtype, arithmetic]
    if degrees != (1, 1):
        parts.append(degrees)  # a sum over ranks rounds differently
    if facts.weight_formats:
        parts.append({name: asdict(each) for name, each in facts.weight_formats.items()})
    if layout.int8:
        parts.append("int8 KV")
    if quantizer_version is not None:
        parts.append({"quantizer": quantizer_version})
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
