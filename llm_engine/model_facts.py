"""What the planner learns about a checkpoint, before it knows the machine or the options."""

from dataclasses import dataclass, field, replace

from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import CacheSpec
from llm_engine.layers.graph import Decoder
from llm_engine.spec.formats import DType, WeightFormat

ENCODERS = "encoders"  # their `fallback_reason`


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
    needs_float32: bool = field(default=False, kw_only=True)  # `stored_dtype` rounds a matrix, such as a router.
    stored_dtype: DType  # that of the checkpoint's matrices that are not quantised
    notes: tuple[str, ...]
    weight_formats: dict[str, WeightFormat] = field(default_factory=dict)  # as in `EngineConfig`

    @property
    def layout(self) -> KVLayout:
        """The layout in the checkpoint's own dtype."""
        return KVLayout(self.caches, self.stored_dtype)

    @property
    def is_encoder(self) -> bool:
        return self.fallback_reason == ENCODERS

    def for_context(self, max_model_len: int | None) -> "ModelFacts":
        """Return the facts with LongRoPE's long rotation if `max_model_len` needs it. It has KV keys of its own.

        Transformers switches when a sequence grows past the original context, which would make cached keys wrong, and
        a token depend on how its prompt was cut into steps. So we choose once, at start, for all sequences.
        """
        if self.decoder is None or not (long_rope := self.decoder.long_rope):
            return self
        original, longest = self.context_tokens, long_rope.tokens
        if (max_model_len or original) <= original:
            note = f"The context is {original:,} tokens; LongRoPE extends it to a --max-model-len of {longest:,}."
            return replace(self, notes=(*self.notes, note))
        note = (
            f"All sequences take LongRoPE's long rotation, so answers within the first {original:,} tokens differ from "
            "those of Transformers, and may be a little worse."
        )
        decoder = replace(self.decoder, rotaries=(long_rope.rotary, *self.decoder.rotaries[1:]))
        return replace(self, decoder=decoder, context_tokens=longest, notes=(*self.notes, note))
