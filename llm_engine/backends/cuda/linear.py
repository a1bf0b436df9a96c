"""The parts of a linear layer, such as q, k and v, are stacked, so that one launch multiplies by all of them."""

from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.cuda.kernels.experts import ExpertGroups
from llm_engine.backends.cuda.kernels.product import expand, product
from llm_engine.backends.torch.linear import FloatMatrix, TorchMatrix
from llm_engine.backends.torch.shared_weights import WeightStore

_MAX_PACKED_TOKENS = 256  # For more, it is quicker to expand a quantised matrix once, and let cuBLAS multiply.


class FusedLinear:
    """Neighbouring parts are stacked if they have the same format. `parts` are views of the stacks."""

    def __init__(self, stacks: list[TorchMatrix], parts: list[TorchMatrix], bias: Tensor | None) -> None:
        self._stacks, self.parts, self._bias = stacks, parts, bias
        self._ends = list(accumulate(map(_outputs, stacks)))

    @classmethod
    def of(
        cls, parts: list[TorchMatrix], biases: list[Tensor | None], dtype: torch.dtype, store: WeightStore | None = None
    ) -> Self:
        """Stack the parts, in the store's memory."""
        stacks, views = [], []
        for run in (list(run) for _, run in groupby(parts, _stacking_key)):
            stacks.append(_stack(run, store or WeightStore()))
            views += _split(stacks[-1], list(map(_outputs, run)))
        some = next((bias for bias in biases if bias is not None), None)
        fused = cls(stacks, views, None if some is None else some.new_zeros(sum(map(_outputs, parts)), dtype=dtype))
        fused.write_biases(biases)
        return fused

    def by_expert(self, experts: int) -> list["FusedLinear"]:
        """Return a view of each expert's layer, if this is one stack of the parts of each in turn."""
        [stack], count = self._stacks, len(self.parts) // experts
        matrices = _split(stack, [self._ends[-1] // experts] * experts)
        biases = [None] * experts if self._bias is None else self._bias.chunk(experts)
        return [
            FusedLinear([matrix], self.parts[expert * count : (expert + 1) * count], bias)
            for expert, (matrix, bias) in enumerate(zip(matrices, biases, strict=True))
        ]

    def write_biases(self, biases: list[Tensor | None]) -> None:
        """Copy in the bias of each part that has one."""
        if self._bias is not None:
            for own, bias in zip(self._bias.split([_outputs(part) for part in self.parts]), biases, strict=True):
                if bias is not None:
                    own.copy_(bias)

    def multiply(self, x: Tensor) -> Tensor:
        """Multiply [tokens, inputs] by all the parts, add the biases, and return the products side by side."""
        if len(self._stacks) == 1:
            return _multiply(x, self._stacks[0], self._bias)
        biases = [None] * len(self._stacks) if self._bias is None else self._bias.tensor_split(self._ends[:-1])
        return torch.cat([_multiply(x, *each) for each in zip(self._stacks, biases, strict=True)], dim=1)

    def multiply_groups(self, x: Tensor, groups: ExpertGroups, choices: int) -> Tensor:
        """Multiply by the chosen experts of one stack. `x` has a row for each of the `choices`, or for each token."""
        [stack] = self._stacks
        out = x.new_empty(choices, self._ends[-1] // len(groups.counts))
        product(x, stack, self._bias, out, groups)
        return out


def can_stack(parts: list[TorchMatrix]) -> bool:
    """Tell whether the parts would make one stack."""
    first = _stacking_key(parts[0])
    return all(_stacking_key(part) == first for part in parts)


def _multiply(x: Tensor, matrix: TorchMatrix, bias: Tensor | None) -> Tensor:
    if isinstance(matrix, FloatMatrix):
        return functional.linear(x, matrix.weights, bias)
    if len(x) > _MAX_PACKED_TOKENS:
        x = x if matrix.order is None else x.index_select(1, matrix.order)
        return functional.linear(x, expand(matrix, x.dtype), bias)
    out = x.new_empty(len(x), _outputs(matrix))
    if len(x):
        product(x, matrix, bias, out)
    return out


def _outputs(matrix: TorchMatrix) -> int:
    return len(matrix.weights if isinstance(matrix, FloatMatrix) else matrix.codes)


def _stacking_key(matrix: TorchMatrix) -> object:
    if isinstance(matrix, FloatMatrix):
        return None
    return matrix.format, None if matrix.order is None else matrix.order.tolist()


def _stack(run: list[TorchMatrix], store: WeightStore) -> TorchMatrix:
    """Return one matrix with the rows of all."""
    if len(run) == 1:
        return store.place_matrix(run[0])
    stacked = {name: store.place(torch.cat([getattr(each, name) for each in run])) for name in _row_tensors(run[0])}
    return replace(run[0], **stacked)


def _split(stack: TorchMatrix, outputs: list[int]) -> list[TorchMatrix]:
    """Return views of the matrix that have these numbers of rows."""
    tensors, bounds = _row_tensors(stack), pairwise([0, *accumulate(outputs)])
    return [replace(stack, **{name: rows[start:end] for name, rows in tensors.items()}) for start, end in bounds]


def _row_tensors(matrix: TorchMatrix) -> dict[str, Tensor]:
    """Return the tensors that have a row for each output, which are those of two dimensions."""
    return {name: value for name, value in vars(matrix).items() if isinstance(value, Tensor) and value.ndim == 2}
