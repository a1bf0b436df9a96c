"""Convert keys and values to and from the int8 KV format of `cache/layout.py`, in torch."""

import torch
from torch import Tensor

from llm_engine.cache.layout import INT8_LEAST_PEAK, INT8_MAX, hadamard_size
from llm_engine.cache.spec import SCALE_BYTES


def quantize(keys: Tensor, values: Tensor) -> Tensor:
    """Turn keys and values, each [..., head_dim], into int8 rows, [2 (K, V), ..., head_dim + SCALE_BYTES]."""
    exact = torch.stack([_hadamard(keys.float()), values.float()])
    scales = exact.abs().amax(-1, keepdim=True).clamp_min(INT8_LEAST_PEAK) * (1 / INT8_MAX)
    codes = (exact / scales).round().nan_to_num().to(torch.int8)
    return torch.cat([codes, scales.view(torch.int8)], dim=-1)


def dequantize(rows: Tensor) -> Tensor:
    """Return the keys and values that `rows` stand for, [2 (K, V), ..., head_dim], in float32."""
    keys, values = rows[..., :-SCALE_BYTES] * scales_of(rows)
    return torch.stack([_hadamard(keys), values])


def scales_of(rows: Tensor) -> Tensor:
    """Return the scale of each row, [..., 1]. It is finite exactly if all that went into the row was finite."""
    return rows[..., -SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.float32)


def _hadamard(x: Tensor) -> Tensor:
    """Apply the orthonormal Hadamard transform, which is its own inverse, to each run of channels."""
    size = hadamard_size(x.shape[-1])
    for stage in range(size.bit_length() - 1):
        low, high = x.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        x = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    return x * size**-0.5
