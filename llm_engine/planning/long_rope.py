"""A LongRoPE model has one rotation for sequences within its original context, and another for longer ones.

Transformers switches when a sequence grows past that length, which would make cached keys wrong, and a token depend on
how its prompt was cut into steps. So we choose once, at start, for all sequences.
"""

from dataclasses import replace

from llm_engine.model_facts import ModelFacts


def choose_rotation(facts: ModelFacts, max_model_len: int | None) -> ModelFacts:
    """Return the facts with the long rotation if `max_model_len` needs it. Each rotation has KV keys of its own."""
    if facts.decoder is None or not (long_rope := facts.decoder.long_rope):
        return facts
    original = facts.context_tokens
    if (max_model_len or original) <= original:
        note = f"The context is {original:,} tokens; LongRoPE extends it to a --max-model-len of {long_rope.tokens:,}."
        return replace(facts, notes=(*facts.notes, note))
    note = (
        f"All sequences take LongRoPE's long rotation, so answers within the first {original:,} tokens differ from "
        "those of Transformers, and may be a little worse."
    )
    decoder = replace(facts.decoder, rotaries=(long_rope.rotary, *facts.decoder.rotaries[1:]))
    return replace(facts, decoder=decoder, context_tokens=long_rope.tokens, notes=(*facts.notes, note))
