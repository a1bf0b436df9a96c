"""Logprobs, which come from the model's own logits before any sampling parameter applies."""

import math

import numpy as np

from llm_engine.sampling.selection import Floats, largest
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Token

MIN_LOGPROB = -9999.0  # In place of minus infinity, which JSON cannot hold. OpenAI's API uses the same number.


def scored_token(logits: Floats, token_id: int, top: int) -> Token:
    """Return a token with its logprob and the `top` likeliest tokens. `logits` is a row with a finite maximum."""
    with np.errstate(over="ignore", under="ignore"):
        shifted = logits - logits.max()
        log_total = math.log(np.exp(shifted).sum())

    def logprob(index: int) -> float:
        return max(float(shifted[index]) - log_total, MIN_LOGPROB)

    likeliest = sorted(largest(logits, top).tolist(), key=lambda index: -logits[index]) if top else []
    return Token(token_id, logprob(token_id), tuple((index, logprob(index)) for index in likeliest))


def non_finite_error() -> RequestError:
    return RequestError(
        "non_finite_logits",
        "the model's logits hold NaN or infinity; check the checkpoint, or start with --dtype float32",
    )
