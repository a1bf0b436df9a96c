"""Every kind of checkpoint lists its tensors in these terms, under the names that Transformers gives them."""

from typing import NamedTuple

from llm_engine.spec.formats import DType, WeightFormat

FLOAT_DTYPES: dict[str, DType] = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class TensorHeader(NamedTuple):
    """A quantised matrix has one header, with the shape of its weights, however many tensors store it."""

    dtype: str  # as safetensors or GGUF names it: "BF16"
    shape: tuple[int, ...]
    format: WeightFormat | None = None  # how it is quantised, if it is


def decoder_name(tensor: str, prefix: str) -> str:
    """Return the name by which a `Decoder` knows the weight that a checkpoint calls `tensor`."""
    return "lm_head" if tensor.endswith("lm_head.weight") else tensor.removeprefix(prefix).removesuffix(".weight")
