"""Fit the options to an encoder. They may be the defaults of all of a cluster's models, and so be meant for another."""

from dataclasses import replace

from llm_engine.config import EngineOptions
from llm_engine.model_facts import ModelFacts
from llm_engine.spec.errors import StartError

_TOKEN_BUDGET = 2048
_DECODERS_OPTIONS = ("quantization", "kv_cache_dtype", "num_blocks", "attention_backend", "draft_quantization")


def encoder_options(options: EngineOptions, facts: ModelFacts) -> tuple[EngineOptions, list[str]]:
    """Return the options that an encoder runs with, and notes on those that have changed. Raise `StartError`."""
    model, defaults, notes = options.model, EngineOptions(), []
    if max(options.prefill_tp, options.decode_tp) > 1:
        raise StartError(f"{model} is an encoder, which has no tensor parallelism; give it a --tp of 1")
    if options.lora:
        raise StartError(f"{model} is an encoder, which takes no LoRA adapters; merge them into it, or drop --lora")
    ignored = [name for name in _DECODERS_OPTIONS if getattr(options, name) != getattr(defaults, name)]
    if options.speculate not in ("auto", "off"):
        ignored.append("speculate")
    if ignored:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in ignored)
        notes.append(f"{model} is an encoder, so these options do not apply to it: {flags}.")
    if options.max_model_len and options.max_model_len > facts.context_tokens:
        notes.append(f"--max-model-len is lowered to the {facts.context_tokens:,} positions that {model} has.")
        options = replace(options, max_model_len=facts.context_tokens)
    options = replace(options, **{name: getattr(defaults, name) for name in ignored})
    return replace(options, prefix_cache=False, token_budget=options.token_budget or _TOKEN_BUDGET), notes
