"""What only Transformers can tell about a checkpoint. It is asked once, since importing it takes seconds."""

import json
from dataclasses import asdict, dataclass
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from llm_engine.checkpoint.files import Checkpoint
from llm_engine.checkpoint.memo import remembered
from llm_engine.spec.config import DecoderSpec
from llm_engine.spec.layout import DType

_READERS = ("describe.py", "../models/families.py", "probe.py")  # a change to one makes remembered facts stale


@dataclass(frozen=True)
class AttentionShape:
    layer_windows: tuple[int | None, ...]
    heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class ModelFacts:
    decoder: DecoderSpec | None
    fallback_reason: str | None  # why there is no `decoder`
    attention: AttentionShape
    vocab_size: int
    context_tokens: int
    parameters: int
    stored_dtype: DType  # holds every matrix of the checkpoint exactly
    notes: tuple[str, ...]


def model_facts(checkpoint: Checkpoint) -> ModelFacts:
    def compute() -> ModelFacts:
        from llm_engine.planning.describe import describe

        return describe(checkpoint)

    readers = sha256(b"".join((Path(__file__).parent / name).read_bytes() for name in _READERS)).hexdigest()
    key = [checkpoint.weights_id, checkpoint.settings, version("transformers"), readers]
    return remembered("models", key, ModelFacts, compute)


def fingerprint(
    checkpoint: Checkpoint,
    facts: ModelFacts,
    dtype: DType,
    weight_dtype: DType,
    arithmetic: str,
    degrees: tuple[int, int] = (1, 1),
) -> str:
    """Covers all that shapes the bits of KV, and nothing else: no path, name or size of pool."""
    if facts.decoder is not None:
        model: object = asdict(facts.decoder)
    else:
        settings = {name: value for name, value in checkpoint.settings.items() if not name.startswith("_")}
        model = [settings, version("transformers"), version("torch")]
    parts = [checkpoint.weights_id, model, asdict(facts.attention), dtype, weight_dtype, arithmetic]
    if degrees != (1, 1):
        parts.append(degrees)  # a sum over ranks rounds differently
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
