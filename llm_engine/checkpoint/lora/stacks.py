"""PEFT adapts a parameter that stacks a mixture's experts with one pair of matrices. This takes them apart."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_engine.layers.moe.spec import MixtureOfExperts
from llm_engine.layers.parts import is_gated

Floats = NDArray[np.float32]
# The columns of a stack of experts' B matrices: PEFT lets the experts alternate, and Unsloth may keep each together.
ColumnLayout = Literal["rank_major", "grouped_by_expert"]
# PEFT wraps a module once for each parameter that it adapts, and the inner wrappers are named `base_layer`.
_STACK = re.compile(r".*\.experts(\.base_layer)*")


class Factors(NamedTuple):
    """The matrices A and B of one module, as they were saved."""

    down: Floats  # [rank, inputs]
    up: Floats  # [outputs, rank], or for a stack also [outputs, experts, rank]

    @property
    def up_matrix(self) -> Floats:
        return self.up.reshape(len(self.up), math.prod(self.up.shape[1:]))

    def size(self, is_transposed: bool) -> tuple[int, int]:
        """Return the inputs and outputs of the matrix that they change."""
        size = (self.down.shape[1], len(self.up))
        return size[::-1] if is_transposed else size


class ExpertStacks:
    """Knows the stacked parameters that Transformers gives the experts of one model."""

    def __init__(self, experts: MixtureOfExperts) -> None:
        self._experts = experts
        self._is_gpt_oss = experts.activation == "swiglu_oai"
        hidden_size, size = experts.hidden_size, experts.size
        first, outputs = ("gate_up_proj", 2 * size) if is_gated(experts.activation) else ("up_proj", size)
        self._sizes = {first: (hidden_size, outputs), "down_proj": (size, hidden_size)}  # inputs and outputs

    def is_stack(self, module: str, factors: Factors) -> bool:
        count = self._experts.count
        return bool(_STACK.fullmatch(module)) and len(factors.down) % count == factors.up_matrix.shape[1] % count == 0

    def are_transposed(self, stacks: Iterable[Factors], is_before_0_19: bool) -> bool:
        """Tell whether an adapter's stacks hold the factors of the transposed matrices.

        PEFT up to 0.18 took every stack for [experts, inputs, outputs], as gpt-oss's are. Its version decides only
        where the sizes do not, since Transformers has transposed the stacks of some families between versions.
        """
        if self._is_gpt_oss:
            return False
        fit_as_they_are = fit_transposed = True
        for factors in stacks:
            fit_as_they_are &= bool(self.parameters(factors, is_transposed=False))
            fit_transposed &= bool(self.parameters(factors, is_transposed=True))
        return is_before_0_19 if fit_as_they_are and fit_transposed else fit_transposed

    def parameters(self, factors: Factors, is_transposed: bool) -> list[str]:
        """Return the parameters that a stack's factors fit. Only its shape tells which one a wrapper is for."""
        return [parameter for parameter, size in self._sizes.items() if size == factors.size(is_transposed)]

    def split(
        self, parameter: str, factors: Factors, layout_of: Callable[[str], ColumnLayout], is_transposed: bool
    ) -> Iterator[tuple[str, Factors]]:
        """Yield the factors of each expert's matrices in a parameter, with their names within the stack."""
        count = self._experts.count
        if factors.up.ndim == 3 or layout_of(parameter) == "grouped_by_expert":
            ups = np.split(factors.up_matrix, count, axis=1)
        else:
            ups = [factors.up[:, expert::count] for expert in range(count)]
        for expert, (down, up) in enumerate(zip(np.split(factors.down, count), ups, strict=True)):
            own = Factors(np.ascontiguousarray(up.T), down.T) if is_transposed else Factors(down, up)
            for projection, rows in self._rows(parameter).items():
                yield f"{expert}.{projection}", Factors(own.down, own.up[rows])

    def _rows(self, parameter: str) -> dict[str, slice]:
        """Return the rows that each of an expert's matrices has in a parameter."""
        *inputs, out = self._experts.projections
        if parameter == "down_proj":
            return {out: slice(None)}
        if len(inputs) == 1:
            return {inputs[0]: slice(None)}
        gate, gated = inputs
        if self._is_gpt_oss:  # Its gates and ups alternate.
            return {gate: slice(0, None, 2), gated: slice(1, None, 2)}
        return {gate: slice(self._experts.size), gated: slice(self._experts.size, None)}
