"""The pooler makes an embedding of each input's hidden states, in place of the sampler.

It adds them in the order of their positions and uses no BLAS, so neither the batch, the chunks nor the number of
threads changes a bit of the result.
"""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llm_engine.checkpoint.safetensors.tensor_files import open_tensor_file
from llm_engine.core.step import SampledTokens, ScheduledTokens
from llm_engine.sampling.selection import Floats
from llm_engine.spec.errors import RequestError
from llm_engine.spec.pooling import DenseActivation, Pooling, PoolingMode, Projection

Doubles = NDArray[np.float64]
Transform = Callable[[Doubles], Doubles]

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
        for position, row in enumerate(hidden.astype(np.float64), first_position):
            weight = position + 1 if self._mode == "weightedmean" else 1
            self._weight += weight
            if self._value is None or self._mode == "lasttoken":
                self._value = row * weight
            elif self._mode == "max":
                np.maximum(self._value, row, out=self._value)
            elif self._mode != "cls":
                self._value += row * weight

    def result(self) -> Doubles:
        assert self._value is not None, "every input has a token to pool"
        if self._mode == "mean_sqrt_len_tokens":
            return self._value / math.sqrt(self._weight)
        return self._value / self._weight if self._mode in ("mean", "weightedmean") else self._value


class Pooler:
    """The accumulators of each row of the persistent batch, kept from one chunk to the next."""

    def __init__(self, pooling: Pooling, folder: Path) -> None:
        self._modes = pooling.modes
        self._transforms = [
            _dense(each, folder) if each.kind == "dense" else _normalize for each in pooling.projections
        ]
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
            message = "the model computed an embedding that is not finite; try --dtype bfloat16 or float32"
            return SampledTokens([], [], RequestError("non_finite_logits", message))
        return SampledTokens([], [], embedding=embedding.tobytes())


def _normalize(vector: Doubles) -> Doubles:
    return vector / max(math.sqrt(np.square(vector).sum()), 1e-12)


def _dense(layer: Projection, folder: Path) -> Transform:
    file = open_tensor_file(folder / layer.weights_file, "pt")
    weights = {name: file.get_tensor(name).double().numpy() for name in file.keys()}  # noqa: SIM118 (not a dict)

    def multiply(name: str, vector: Doubles) -> Doubles:
        return np.einsum("oi,i->o", weights[f"{name}.weight"], vector) + weights.get(f"{name}.bias", 0)

    def apply(vector: Doubles) -> Doubles:
        result = _ACTIVATIONS[layer.activation](multiply("linear", vector))
        if not layer.residual:
            return result
        return result + (vector if len(vector) == len(result) else multiply("residual", vector))

    return apply
