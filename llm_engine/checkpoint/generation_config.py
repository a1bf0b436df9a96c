"""Read what a checkpoint's generation config says of sampling, and of how an answer ends."""

import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from llm_engine.checkpoint.files import Checkpoint
from llm_engine.checkpoint.json_files import optional_json, read_json
from llm_engine.spec.errors import StartError
from llm_engine.spec.sampling import TokenRules

_RANGES = {  # both ends included
    "temperature": (0, 1e6),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-9, 1e6),
}
# These choose ways of decoding that the sampler lacks, unless they are absent, 0, false or have the value here.
_OTHER_DECODING = {
    **dict.fromkeys(("num_beams", "typical_p", "top_h", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers", "force_words_ids"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "token_healing"), 0),
    **dict.fromkeys(("watermarking_config", "mirostat", "xtc_probability"), 0),
}
_MOST_BIAS = 1e30  # Sums of these are finite in float32.

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Ids = Annotated[tuple[int, ...], Meta(min_length=1)]
Text = Annotated[str, Meta(min_length=1)]


class _Limits(Struct):
    """The settings that bound an answer's tokens and its length."""

    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    bad_words_ids: list[Ids] | None = None
    sequence_bias: list[tuple[Ids, float]] | None = None
    no_repeat_ngram_size: Count | None = None
    max_new_tokens: Count | None = None
    min_new_tokens: Count | None = None
    min_length: Count | None = None
    stop_strings: Text | list[Text] | None = None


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
            raise _wrong(checkpoint, f"the {name} {value!r}")
    if stated.get("do_sample") is False:
        defaults["temperature"] = 0.0
    limits = _limits(checkpoint)
    lengths = {"max_tokens": limits.max_new_tokens, "min_tokens": limits.min_new_tokens}
    if limits.min_new_tokens is None:
        lengths["min_length"] = limits.min_length
    return defaults | {name: count for name, count in lengths.items() if count}


def token_rules(checkpoint: Checkpoint, vocab_size: int) -> TokenRules | None:
    """Return the checkpoint's rules for the next token, if it has any. Ids that the model lacks are left out."""

    def exists(ids: tuple[int, ...]) -> bool:
        return all(0 <= each < vocab_size for each in ids)

    limits, end_ids = _limits(checkpoint), end_token_ids(checkpoint, vocab_size)
    biases = {ids: bias for ids, bias in limits.sequence_bias or () if exists(ids)}
    if any(map(math.isnan, biases.values())):
        raise _wrong(checkpoint, "a sequence_bias that is not a number")
    barred: list[tuple[int, ...]] = [(each,) for each in limits.suppress_tokens or ()]
    # As in Transformers, an end token is no bad word.
    barred += [ids for ids in limits.bad_words_ids or () if len(ids) > 1 or ids[0] not in end_ids]
    barred += [ids for ids, bias in biases.items() if bias <= -_MOST_BIAS]
    rules = TokenRules(
        barred=tuple(filter(exists, barred)),
        biases=tuple((ids, min(bias, _MOST_BIAS)) for ids, bias in biases.items() if bias > -_MOST_BIAS),
        avoided_first=tuple(each for each in limits.begin_suppress_tokens or () if exists((each,))),
        no_repeat_ngram_size=limits.no_repeat_ngram_size or 0,
    )
    if len({ids[-1] for ids in rules.barred}) == vocab_size:
        raise _wrong(checkpoint, "rules that bar every token")
    return None if rules == TokenRules() else rules


def stop_strings(checkpoint: Checkpoint) -> tuple[str, ...]:
    stated = _limits(checkpoint).stop_strings or ()
    return (stated,) if isinstance(stated, str) else tuple(stated)


def decoding_notes(checkpoint: Checkpoint) -> list[str]:
    """Name the ways of decoding that the checkpoint asks for and does not get."""
    stated = _generation_config(checkpoint)
    names = [name for name, neutral in _OTHER_DECODING.items() if stated.get(name) and stated[name] != neutral]
    return [f"The sampler has no {', '.join(names)}, which the model's generation config sets."] if names else []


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
    path = checkpoint.folder / "generation_config.json"
    return read_json(path) if path.exists() else checkpoint.settings  # Older checkpoints have all in config.json.


def _limits(checkpoint: Checkpoint) -> _Limits:
    try:
        return msgspec.convert(_generation_config(checkpoint), _Limits, strict=False)
    except msgspec.ValidationError as error:
        raise _wrong(checkpoint, f"a wrong setting ({error})") from error


def _wrong(checkpoint: Checkpoint, problem: str) -> StartError:
    return StartError(f"the generation config of {checkpoint.name} has {problem}; correct it")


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
