"""These records hold what the planner learns about a checkpoint, before it knows the machine or the options."""

from dataclasses import dataclass, field

from llm_engine.cache.layout import DType, KVLayout, WideHeads
from llm_engine.cache.spec import StateShape
from llm_engine.config import DecoderSpec
from llm_engine.spec.formats import WeightFormat


@dataclass(frozen=True)
class AttentionShape:
    """This is the shape of a model's attention. Its fields are hashed into every KV key, so their names must stay."""

    layer_windows: tuple[int | None, ...]
    heads: int
    kv_heads: int
    head_dim: int
    state: StateShape | None = None  # of the recurrent layers, which `layer_windows` leaves out
    wide: WideHeads | None = None

    def layout(self, dtype: DType, block_size: int = 16, int8: bool = False) -> KVLayout:
        return KVLayout(
            self.layer_windows, self.kv_heads, self.head_dim, dtype, block_size, int8, self.state, self.wide
        )


@dataclass(frozen=True)
class ModelFacts:
    """The facts say whether our own decoder can run a model, and how large the model is."""

    decoder: DecoderSpec | None
    fallback_reason: str | None  # why there is no `decoder`
    attention: AttentionShape
    vocab_size: int
    context_tokens: int
    parameters: int
    stored_dtype: DType  # holds exactly every matrix of the checkpoint that is not quantised
    notes: tuple[str, ...]
    weight_formats: dict[str, WeightFormat] = field(default_factory=dict)  # as in `EngineConfig`
