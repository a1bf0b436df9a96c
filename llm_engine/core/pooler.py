"""The pooler makes an embedding or a score of each input's hidden states, in place of the sampler.

It adds them in the order of their positions and uses no BLAS, so neither the batch, the chunks nor the number of
threads changes a bit of the result.
"""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llm_engine.checkpoint.files import read_config
from llm_engine.checkpoint.heads import SCORE_TENSOR
from llm_engine.checkpoint.safetensors.tensor_files import open_tensor_file
from llm_engine.config import EngineConfig
from llm_engine.core.step import SampledTokens, ScheduledTokens
from llm_engine.sampling.selection import Floats
from llm_engine.spec.errors import RequestError
from llm_engine.spec.pooling import DenseActivation, PoolingMode, Projection

Doubles = NDArray[np.float64]
Transform = Callable[[Doubles], Doubles]

_NORM_EPS = 1e-5  # torch's default
_ACTIVATIONS: dict[DenseActivation, Transform] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
}


class _Accumulator:
    """What one pooling mode needs of the hidden states so far."""

    def __init__(self, mode: PoolingMode) -> None:
        self._mode = mode
        self._weight = 0
        self._value: Doubles | None = None

    def add(self, hidden: Floats, first_position: int) -> None:
        """Take in consecutive hidden states, [tokens, hidden size]."""
        if not len(hidden) or (self._mode == "cls" and self._value is not None):
            return
        if self._mode in ("cls", "lasttoken"):
            self._value = hidden[0 if self._mode == "cls" else -1].astype(np.float64)
            return
        rows = hidden.astype(np.float64)
        weights = np.ones(len(rows))
        if self._mode == "weightedmean":
            weights += np.arange(first_position, first_position + len(rows))
            rows *= weights[:, None]
        self._weight += int(weights.sum())
        combine = np.maximum if self._mode == "max" else np.add
        if self._value is not None:
            rows[0] = combine(self._value, rows[0])
        self._value = combine.reduce(rows, axis=0)  # Along this axis, NumPy takes the rows one after another.

    def result(self) -> Doubles:
        assert self._value is not None, "every input has a token to pool"
        if self._mode == "mean_sqrt_len_tokens":
            return self._value / math.sqrt(self._weight)
        return self._value / self._weight if self._mode in ("mean", "weightedmean") else self._value


class Pooler:
    """The accumulators of each row of the persistent batch, kept from one chunk to the next."""

    def __init__(self, config: EngineConfig) -> None:
        pooling, folder = config.pooling, Path(config.folder)
        assert pooling
        self._modes = pooling.modes
        self._transforms = [_projection(each, folder) for each in pooling.projections]
        if pooling.head == "logits":
            self._transforms.append(_logit_difference(*pooling.answer_token_ids))
        elif pooling.head == "classifier" and not config.is_encoder:
            self._transforms.append(_score_head(config.model, folder))
        self._transforms.append(_ACTIVATIONS[pooling.activation])
        self._rows: dict[int, tuple[int, list[_Accumulator]]] = {}  # each with its input's length

    def admit(self, row: int, length: int) -> None:
        """Begin an input of `length` tokens in a row. One that was preempted begins again."""
        self._rows[row] = length, [_Accumulator(mode) for mode in self._modes]

    def pool(self, all_scheduled: list[ScheduledTokens], hidden: Floats) -> list[SampledTokens]:
        """Take a step's hidden states, and return a result for each row. A last chunk's result has the vector."""
        results, first = [], 0
        for scheduled in all_scheduled:
            length, accumulators = self._rows[scheduled.row]
            num_tokens = max(0, scheduled.end - scheduled.logits_from)
            with np.errstate(all="ignore"):
                for accumulator in accumulators:
                    accumulator.add(hidden[first : first + num_tokens], scheduled.logits_from)
                results.append(self._finish(accumulators) if scheduled.end == length else SampledTokens([], []))
            first += num_tokens
        return results

    def _finish(self, accumulators: list[_Accumulator]) -> SampledTokens:
        vector = np.concatenate([each.result() for each in accumulators])
        for transform in self._transforms:
            vector = transform(vector)
        if not np.isfinite(embedding := vector.astype("<f4")).all():
            message = "the model computed an embedding or a score that is not finite; try --dtype bfloat16 or float32"
            return SampledTokens([], [], RequestError("non_finite_logits", message))
        return SampledTokens([], [], embedding=embedding.tobytes())


def _normalize(vector: Doubles) -> Doubles:
    return vector / max(math.sqrt(np.square(vector).sum()), 1e-12)


def _logit_difference(true_id: int, false_id: int | None = None) -> Transform:
    return lambda logits: logits[[true_id]] - (0 if false_id is None else logits[false_id])


def _score_head(model: str, folder: Path) -> Transform:
    """Return a decoder's sequence classification head."""
    files = read_config(model, folder).open_files("pt")
    weight = files.get_tensor(SCORE_TENSOR).double().numpy()
    bias = files.get_tensor("score.bias").double().numpy() if "score.bias" in files.names else 0
    return lambda vector: np.einsum("oi,i->o", weight, vector) + bias


def _projection(layer: Projection, folder: Path) -> Transform:
    if layer.kind == "normalize":
        return _normalize
    file = open_tensor_file(folder / layer.weights_file, "pt")
    weights = {name: file.get_tensor(name).double().numpy() for name in file.keys()}  # noqa: SIM118 (not a dict)
    return _dense(layer, weights) if layer.kind == "dense" else _layer_norm(weights)


def _layer_norm(weights: dict[str, Doubles]) -> Transform:
    return lambda x: (x - x.mean()) / math.sqrt(x.var() + _NORM_EPS) * weights["norm.weight"] + weights["norm.bias"]


def _dense(layer: Projection, weights: dict[str, Doubles]) -> Transform:
    def multiply(name: str, vector: Doubles) -> Doubles:
        return np.einsum("oi,i->o", weights[f"{name}.weight"], vector) + weights.get(f"{name}.bias", 0)

    def apply(vector: Doubles) -> Doubles:
        result = _ACTIVATIONS[layer.activation](multiply("linear", vector))
        if not layer.residual:
            return result
        return result + (vector if len(vector) == len(result) else multiply("residual", vector))

    return apply
