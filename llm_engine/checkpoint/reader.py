"""The one interface through which every kind of checkpoint gives its weights."""

from typing import TYPE_CHECKING, Protocol

from llm_engine.checkpoint.quantization.quantized import QuantizedMatrix
from llm_engine.layers.parts import Matrix, Norm

if TYPE_CHECKING:
    from torch import Tensor


class Weights(Protocol):
    """A reader gives the tensors that a `Decoder` names, and of each matrix only the part that one rank holds."""

    def norm(self, norm: Norm) -> "Tensor":
        """Return the norm's weight in float32, without the decoder's `norm_offset`."""

    def matrix(self, matrix: Matrix) -> "Tensor | QuantizedMatrix":
        """Return [outputs, inputs]. It is quantised if `weight_formats` names it, and otherwise as it is stored."""

    def bias(self, matrix: Matrix) -> "Tensor | None":
        """Return [outputs] in float32, or None if this rank adds no bias."""
