"""This module reads the end tokens and the sampling defaults that a checkpoint recommends."""

import math
from pathlib import Path
from typing import Any

from llm_engine.checkpoint.files import Checkpoint
from llm_engine.checkpoint.json_files import optional_json
from llm_engine.spec.errors import StartError

_RANGES = {  # both ends included
    "temperature": (0, 1e6),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-9, 1e6),
}


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, float]:
    """Return only what the checkpoint states. An absent `do_sample` does not mean greedy, as in Transformers."""
    stated = _generation_config(checkpoint)
    defaults = {name: stated[name] for name in _RANGES if stated.get(name) is not None}
    if isinstance(top_k := defaults.get("top_k"), float) and top_k.is_integer():
        defaults["top_k"] = int(top_k)
    if defaults.get("top_k") == -1:  # vLLM's way to turn it off
        defaults["top_k"] = 0
    for name, value in defaults.items():
        lowest, highest = _RANGES[name]
        if type(value) not in ((int,) if name == "top_k" else (int, float)) or not lowest <= value <= highest:
            source = checkpoint.name if checkpoint.gguf else f"generation_config.json of {checkpoint.name}"
            raise StartError(f"{source} has the {name} {value!r}; correct it")
    if stated.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def end_token_ids(checkpoint: Checkpoint, vocab_size: int, tokenizer_folder: Path | None = None) -> tuple[int, ...]:
    """Return the end tokens of the generation config, or else of the model's config, and the tokenizer's own."""
    settings, folder = checkpoint.settings, tokenizer_folder or checkpoint.folder
    sources = (_generation_config(checkpoint), settings, settings.get("text_config") or {})
    stated: object = next((source["eos_token_id"] for source in sources if source.get("eos_token_id") is not None), [])
    ids: list[Any] = stated if isinstance(stated, list) else [stated]
    if any(type(token_id) is not int for token_id in ids):
        raise StartError(f"{checkpoint.name} has the eos_token_id {stated!r}; make it a token id or a list of them")
    return tuple(each for each in dict.fromkeys([*ids, *_tokenizer_end_ids(folder)]) if 0 <= each < vocab_size)


def _generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.gguf:
        return checkpoint.gguf.model.generation
    return optional_json(checkpoint.folder / "generation_config.json")


def _tokenizer_end_ids(folder: Path) -> list[int]:
    # Chat fine-tunes often change the end token in the tokenizer alone.
    settings = optional_json(folder / "tokenizer_config.json")
    token = settings.get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    if text is None:
        return []
    added = [each | {"id": key} for key, each in (settings.get("added_tokens_decoder") or {}).items()]
    added = added or optional_json(folder / "tokenizer.json").get("added_tokens", [])
    return [int(each["id"]) for each in added if each["content"] == text]
