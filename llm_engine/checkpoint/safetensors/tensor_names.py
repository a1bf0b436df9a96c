"""Trainers, mergers and converters save the same model under different names. This module finds the usual ones."""

import re
from collections.abc import Collection

_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "")  # Any other comes after these.
_EMBEDDING, _HEAD = "embed_tokens.", "lm_head."
_UNPREFIXED = re.compile(r"(embed_tokens|norm|layers)\.")
_FIRST_LAYER = re.compile(r"(|.*\.)layers\.0\.")
_NEMOTRON_EMBEDDING = re.compile(r"^(|backbone\.|model\.)embeddings\.(?=weight$)")


def usual_embedding(name: str) -> str:
    """Return a tensor's name as it is, unless it is Nemotron-H's name for the embedding."""
    return _NEMOTRON_EMBEDDING.sub(rf"\1{_EMBEDDING}", name)


def usual_names(stored: Collection[str], tied: bool, headless: bool) -> dict[str, str]:
    """Return the stored name of each tensor that may matter, by its usual name.

    Of the embeddings and the heads, only the model's own are kept, and no head at all if it is `headless`.
    `tied` is false if the config rules out that the two are one matrix.
    """
    names = {usual_embedding(name): name for name in stored}
    if any(_UNPREFIXED.match(name, len("model.")) for name in names if name.startswith("model.")):
        # Transformers adds the prefix to each name that lacks it.
        names = {f"model.{name}": names[name] for name in names if _UNPREFIXED.match(name)} | {
            name: names[name] for name in names if not _UNPREFIXED.match(name)
        }
    if (prefix := _decoder_prefix(names)) is None:
        return names
    heads = {name.partition(_HEAD)[0] + _HEAD for name in names if f".{_HEAD}" in f".{name}"}
    # A draft model or a reference model may have been saved beside it, with a head of its own.
    head = min(
        (each for each in heads if prefix.startswith(each.removesuffix(_HEAD)) or not prefix), key=len, default=None
    )
    embedding = prefix + _EMBEDDING
    if head and tied and not any(name.startswith(embedding) for name in names):
        names = {embedding + name.removeprefix(head) if name.startswith(head) else name: names[name] for name in names}
    own = (embedding, head) if head and not headless else (embedding,)
    return {
        name: source
        for name, source in names.items()
        if name.startswith(own) or not (f".{_EMBEDDING}" in f".{name}" or f".{_HEAD}" in f".{name}")
    }


def _decoder_prefix(names: Collection[str]) -> str | None:
    """Return what stands before the decoder's layers, if they are named as a Llama's are."""
    layered = {match[1] for name in names if (match := _FIRST_LAYER.match(name))}
    found = [each for each in layered if f"{each}norm.weight" in names or f"{each}{_EMBEDDING}weight" in names]
    return next((each for each in _PREFIXES if each in found), min(found, default=None))
