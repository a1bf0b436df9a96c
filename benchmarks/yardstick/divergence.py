"""Measure how far an engine's logits are from those of Transformers in float32."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.yardstick import Figures

TOPICS = ["assignment", "compound", "execmodel", "formatstrings", "objects", "specialnames", "typesseq", "types"]
PASSAGE_TOKENS = 512


def write_reference(checkpoint: Path, target: Path) -> None:
    """Score eight passages of 512 tokens from Python's own manual, and save their ids and logprobs."""
    from pydoc_data.topics import topics

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    arrays: dict[str, Any] = {}
    for topic in TOPICS:
        ids = tokenizer(topics[topic][:6000]).input_ids[:PASSAGE_TOKENS]
        with torch.no_grad():
            arrays |= {f"{topic}.ids": ids, topic: model(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()}
    with target.open("wb") as file:
        np.savez(file, **arrays)


def divergence(reference: Path, logits_of: Callable[[list[int]], np.ndarray]) -> Figures:
    """Return the mean KL divergence, the mean error of the text's own logprobs, and the top-1 agreement.

    `logits_of` takes the ids of a passage and returns [tokens, vocabulary].
    """
    rows = []
    with np.load(reference) as saved:
        for topic in TOPICS:
            ids, want = saved[f"{topic}.ids"].tolist(), saved[topic]
            got = logits_of(ids)
            got = got - got.max(-1, keepdims=True)
            got -= np.log(np.exp(got).sum(-1, keepdims=True))
            kl = (np.exp(want) * (want - got)).sum(-1).mean()
            error = np.abs((want - got)[range(len(ids) - 1), ids[1:]]).mean()
            rows.append((kl, error, (want.argmax(-1) == got.argmax(-1)).mean() * 100))
    names = "divergence.kl", "divergence.logprob_error", "divergence.top1_percent"
    return dict(zip(names, np.mean(rows, axis=0).tolist(), strict=True))
