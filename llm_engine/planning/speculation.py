"""Resolve `--speculate`: whether decode steps verify drafts, and which model makes them, if any."""

import json
from collections.abc import Callable
from dataclasses import replace

from llm_engine.config import SPECULATION_MODES, EngineConfig, EngineOptions
from llm_engine.spec.errors import StartError
from llm_engine.speculation.draft_model import DRAFT_CONTEXT_TOKENS, DRAFT_SEQUENCES, MIN_CONTEXT_TOKENS
from llm_engine.text.tokenizer import tokenizer_json


def plan_draft_model(options: EngineOptions, plan: Callable[[EngineOptions], EngineConfig]) -> EngineConfig | None:
    """Have `plan` download and plan the draft model, if there is one. Its KV pool has a window for each sequence."""
    if not (isinstance(options.speculate, str) and options.speculate):
        raise StartError(f"--speculate must be {', '.join(SPECULATION_MODES)} or a model, not {options.speculate!r}")
    if options.speculate in SPECULATION_MODES:
        if options.draft_quantization != "none":
            raise StartError("--draft-quantization applies to a draft model; name one with --speculate MODEL")
        return None
    own = EngineOptions(
        options.speculate,
        device="cpu",
        dtype=options.dtype,
        max_num_seqs=DRAFT_SEQUENCES,
        quantization=options.draft_quantization,
        instruction_set=options.instruction_set,
        speculate="off",
        max_images=0,
    )
    try:
        draft = plan(own)
    except StartError as error:
        modes = ", ".join(SPECULATION_MODES)
        raise StartError(f"--speculate takes {modes} or a draft model, and as a model: {error}") from error
    for unfit, cause in (
        (draft.path != "tuned", "the tuned decoder does not cover it"),
        (draft.pooling, "it is an embedding model or a reranker"),
        (draft.default_adapter, "it is a LoRA adapter"),
        (draft.layout.state, "it has recurrent state"),
        (draft.max_model_len < MIN_CONTEXT_TOKENS, f"its context has fewer than {MIN_CONTEXT_TOKENS} tokens"),
    ):
        if unfit:
            raise StartError(f"{options.speculate} cannot be a draft model, since {cause}")
    tokens = min(draft.max_model_len, DRAFT_CONTEXT_TOKENS)
    blocks = draft.max_num_seqs * len(draft.layout.groups) * draft.layout.blocks_for(tokens)
    return replace(draft, max_model_len=tokens, num_blocks=blocks, notes=())


def draft_bytes(draft: EngineConfig | None, workers: int) -> int:
    """Return the memory that a draft model takes on a host: its weights once, and a KV pool for each worker."""
    return draft.weight_bytes + workers * draft.num_blocks * draft.layout.block_bytes if draft else 0


def with_speculation(config: EngineConfig, options: EngineOptions, draft: EngineConfig | None) -> EngineConfig:
    """Add speculation to the served model's config. Raise `StartError` if the draft model does not suit that."""
    suits = config.path == "tuned" and not config.pooling
    if not draft:
        return replace(config, speculate=options.speculate == "ngram" or (options.speculate == "auto" and suits))
    if not suits:
        raise takes_no_draft_model(config.model)
    _check_same_tokenizer(config, draft)
    return replace(config, speculate=True, draft=draft)


def takes_no_draft_model(model: str) -> StartError:
    """Return the refusal of a draft model for a served model that does not generate on the tuned path."""
    return StartError(
        f"a draft model needs a model that generates on the tuned CPU path, which {model} does not do here; "
        "use --speculate ngram or off"
    )


def _check_same_tokenizer(config: EngineConfig, draft: EngineConfig) -> None:
    """Refuse a draft model that numbers its tokens otherwise. Added tokens may differ, as they do within a family."""
    served, drafted = (json.loads(tokenizer_json(each)) for each in (config, draft))
    added = {token["id"] for each in (served, drafted) for token in each["added_tokens"]}
    if _spellings(served["model"]["vocab"], added) != _spellings(drafted["model"]["vocab"], added):
        raise StartError(
            f"the draft model {draft.model} has another tokenizer than {config.model}, so its drafts would be "
            "useless; choose a smaller model of the same family"
        )


def _spellings(vocab: dict[str, int] | list[tuple[str, float]], without: set[int]) -> dict[int, str]:
    """Return each token of a vocabulary by its id. A Unigram model lists them in order, and the others map them."""
    pairs = vocab.items() if isinstance(vocab, dict) else ((entry[0], place) for place, entry in enumerate(vocab))
    return {token_id: text for text, token_id in pairs if token_id not in without}
