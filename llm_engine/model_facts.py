"""What the planner learns about a checkpoint, before it knows the machine or the options."""

from dataclasses import dataclass, field

from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import CacheSpec
from llm_engine.layers.graph import Decoder
from llm_engine.spec.formats import DType, WeightFormat


@dataclass(frozen=True)
class ModelFacts:
    """Whether our own decoder can run a model, what its layers cache, and how large it is."""

    decoder: Decoder | None
    fallback_reason: str | None  # why there is no `decoder`
    query_heads: int
    caches: tuple[CacheSpec | None, ...]  # for each layer
    vocab_size: int
    context_tokens: int
    parameters: int
    stored_dtype: DType  # holds exactly every matrix of the checkpoint that is not quantised
    notes: tuple[str, ...]
    weight_formats: dict[str, WeightFormat] = field(default_factory=dict)  # as in `EngineConfig`

    @property
    def layout(self) -> KVLayout:
        """The layout in the checkpoint's own dtype."""
        return KVLayout(self.caches, self.stored_dtype)
