"""What only Transformers can tell about a checkpoint. It is asked once, since importing it takes seconds."""

from dataclasses import dataclass
from importlib.metadata import version

from llm_engine.models.checkpoint import Checkpoint
from llm_engine.models.memo import remembered
from llm_engine.spec.config import DecoderSpec
from llm_engine.spec.layout import DType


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
        from llm_engine.models.describe import describe

        return describe(checkpoint)

    key = [checkpoint.weights_id, checkpoint.settings, version("transformers")]
    return remembered("models", key, ModelFacts, compute)
