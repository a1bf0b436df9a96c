"""Random sampling from a row of scores: temperature, top-k, top-p, min-p and the seeded random numbers."""

import struct
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from llm_engine.sampling.selection import Floats, Indexes, largest, nucleus
from llm_engine.spec.sampling import Sampling

BUCKET_SIZE = 256  # The first pass of `sample_token` sums this many weights together.
_HASHER = blake2b(digest_size=8)
_KEY = struct.Struct("<3Q")


def uniform(seed: int, sample_index: int, position: int) -> float:
    """Return the random number in [0, 1) of one output token. It needs no state, so any worker can resume a sample."""
    return (int.from_bytes(random_bytes(seed, sample_index, position), "little") >> 11) / 2**53


def uniforms(random: list[bytes]) -> NDArray[np.float64]:
    """Return what `uniform` would for each of many tokens, given their `random_bytes`."""
    return (np.frombuffer(b"".join(random), "<u8") >> 11) / 2**53


def random_bytes(seed: int, sample_index: int, position: int) -> bytes:
    hasher = _HASHER.copy()  # This is quicker than making one.
    hasher.update(_KEY.pack(seed, sample_index, position))
    return hasher.digest()


def candidates(scores: Floats, sampling: Sampling) -> tuple[Indexes | None, Floats]:
    """Return the ids that may be sampled (None for all) and their weights, of which the largest is 1."""
    ids = None
    if 0 < sampling.top_k < len(scores):
        ids = largest(scores, sampling.top_k)
        scores = scores[ids]
    with np.errstate(over="ignore", under="ignore"):
        weights = scores - scores.max()
        weights /= min(max(sampling.temperature, 1e-30), 1e30)  # beyond these, float32 would make 0/0 or inf/inf
        np.exp(weights, out=weights)
    if sampling.top_p < 1:
        ids, weights = _keep(ids, weights, nucleus(weights, sampling.top_p))
    if sampling.min_p > 0:
        ids, weights = _keep(ids, weights, np.flatnonzero(weights >= sampling.min_p))
    return ids, weights


def sample_token(scores: Floats, sampling: Sampling, quantile: float) -> int:
    """Return the token at `quantile` of the cumulative distribution, which is in id order."""
    ids, weights = candidates(scores, sampling)
    # A running sum over the vocabulary is slow, so find the bucket first and then the token within it.
    bucket, within = _locate(np.add.reduceat(weights, np.arange(0, len(weights), BUCKET_SIZE)), quantile)
    start = bucket * BUCKET_SIZE
    index = start + _locate(weights[start : start + BUCKET_SIZE], within)[0]
    return index if ids is None else int(ids[index])


def _keep(ids: Indexes | None, weights: Floats, indices: Indexes) -> tuple[Indexes, Floats]:
    return indices if ids is None else ids[indices], weights[indices]


def _locate(weights: Floats, quantile: float) -> tuple[int, float]:
    """Return which weight covers `quantile` of the total, and how far into it. That weight is never 0."""
    ends = np.cumsum(weights, dtype=np.float64)
    target = min(quantile * ends[-1], np.nextafter(ends[-1], 0))
    index = int(np.searchsorted(ends, target, side="right"))
    return index, float((target - (ends[index - 1] if index else 0.0)) / weights[index])
