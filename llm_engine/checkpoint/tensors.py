"""Every kind of checkpoint lists and reads its tensors in these terms, under the names that Transformers gives them."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from llm_engine.cache.spec import DType
from llm_engine.checkpoint.quantization.quantized import QuantizedMatrix
from llm_engine.layers.parts import Matrix, Norm
from llm_engine.spec.formats import WeightFormat

if TYPE_CHECKING:
    from torch import Tensor

FLOAT_DTYPES: dict[str, DType] = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class TensorHeader(NamedTuple):
    """A quantised matrix has one header, with the shape of its weights, however many tensors store it."""

    dtype: str  # as safetensors or GGUF names it: "BF16"
    shape: tuple[int, ...]
    format: WeightFormat | None = None  # how it is quantised, if it is


def decoder_name(tensor: str, prefix: str) -> str:
    """Return the name by which a `Decoder` knows the weight that a checkpoint calls `tensor`."""
    return "lm_head" if tensor.endswith("lm_head.weight") else tensor.removeprefix(prefix).removesuffix(".weight")


class Weights(Protocol):
    """A reader gives the tensors that a `Decoder` names, and of each matrix only the part that one rank holds."""

    def norm(self, norm: Norm) -> "Tensor":
        """Return the norm's weight in float32, without the decoder's `norm_offset`."""

    def matrix(self, matrix: Matrix) -> "Tensor | QuantizedMatrix":
        """Return [outputs, inputs]. It is quantised if `weight_formats` names it, and otherwise as it is stored."""

    def bias(self, matrix: Matrix) -> "Tensor | None":
        """Return [outputs] in float32, or None if this rank adds no bias."""
