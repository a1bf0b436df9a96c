"""The parts of a linear layer, such as q, k and v, are stacked, so that one launch multiplies by all of them."""

from dataclasses import replace
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.cuda.kernels.quantized import quantized_product
from llm_engine.backends.torch.linear import FloatMatrix, TorchMatrix
from llm_engine.backends.torch.shared_weights import WeightStore


class FusedLinear:
    """Neighbouring parts are stacked if they have the same format. `parts` are views of the stacks."""

    def __init__(
        self,
        parts: list[TorchMatrix],
        biases: list[Tensor | None],
        dtype: torch.dtype,
        store: WeightStore | None = None,
    ) -> None:
        self._stacks = [_stack(list(run), store or WeightStore()) for _, run in groupby(parts, _stacking_key)]
        self.parts = [view for _, views in self._stacks for view in views]
        self._ends = list(accumulate(_outputs(stack) for stack, _ in self._stacks))
        self._bias = None
        if (some := next((bias for bias in biases if bias is not None), None)) is not None:
            self._bias = some.new_zeros(self._ends[-1], dtype=dtype)
            self.write_biases(biases)

    def write_biases(self, biases: list[Tensor | None]) -> None:
        """Copy in the bias of each part that has one."""
        if self._bias is not None:
            for own, bias in zip(self._bias.split([_outputs(part) for part in self.parts]), biases, strict=True):
                if bias is not None:
                    own.copy_(bias)

    def multiply(self, x: Tensor) -> Tensor:
        """Multiply [tokens, inputs] by all the parts, add the biases, and return the products side by side."""
        if len(self._stacks) == 1 and isinstance(only := self._stacks[0][0], FloatMatrix):
            return functional.linear(x, only.weights, self._bias)
        out = x.new_empty(len(x), self._ends[-1])
        for (stack, _), (start, end) in zip(self._stacks, pairwise([0, *self._ends]), strict=True):
            bias = None if self._bias is None else self._bias[start:end]
            if isinstance(stack, FloatMatrix):
                out[:, start:end] = functional.linear(x, stack.weights, bias)
            else:
                quantized_product(x, stack, bias, out[:, start:end])
        return out


def _outputs(matrix: TorchMatrix) -> int:
    return len(matrix.weights if isinstance(matrix, FloatMatrix) else matrix.codes)


def _stacking_key(matrix: TorchMatrix) -> object:
    if isinstance(matrix, FloatMatrix):
        return None
    return matrix.format, None if matrix.order is None else matrix.order.tolist()


def _stack(run: list[TorchMatrix], store: WeightStore) -> tuple[TorchMatrix, list[TorchMatrix]]:
    """Return one matrix with the rows of all, and each of them again as a view of it."""
    if len(run) == 1:
        return (only := store.place_matrix(run[0])), [only]
    # The tensors of two dimensions are those with a row for each output.
    names = [name for name, value in vars(run[0]).items() if isinstance(value, Tensor) and value.ndim == 2]
    stacked = {name: store.place(torch.cat([getattr(matrix, name) for matrix in run])) for name in names}
    bounds = pairwise([0, *accumulate(map(_outputs, run))])
    views = [replace(run[0], **{name: rows[start:end] for name, rows in stacked.items()}) for start, end in bounds]
    return replace(run[0], **stacked), views
