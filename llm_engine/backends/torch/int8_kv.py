"""Convert keys and values to and from the int8 KV format of `cache/layout.py`, in torch."""

import torch
from torch import Tensor

from llm_engine.cache.layout import INT8_LEAST_PEAK, INT8_MAX, hadamard_size
from llm_engine.cache.spec import SCALE_BYTES, Latent, scale_bytes


def quantize(keys: Tensor, values: Tensor) -> Tensor:
    """Turn keys and values, each [..., head_dim], into int8 rows, [2 (K, V), ..., head_dim + SCALE_BYTES]."""
    return torch.cat(_codes_and_scales(torch.stack([_hadamard(keys.float()), values.float()])), dim=-1)


def dequantize(rows: Tensor) -> Tensor:
    """Return the keys and values that `rows` stand for, [2 (K, V), ..., head_dim], in float32."""
    keys, values = rows[..., :-SCALE_BYTES] * scales_of(rows, planes=2)
    return torch.stack([_hadamard(keys), values])


def quantize_latents(keys: Tensor, spec: Latent) -> Tensor:
    """Turn latents with their rotary keys, [..., head_dim], into int8 rows, [..., head_dim + 2 * SCALE_BYTES]."""
    parts = keys.float().split([len(part) for part in spec.parts], dim=-1)
    codes, scales = zip(*(_codes_and_scales(_hadamard(part)) for part in parts), strict=True)
    return torch.cat([*codes, *scales], dim=-1)


def dequantize_latents(rows: Tensor, spec: Latent) -> Tensor:
    """Return the latents with their rotary keys that `rows` stand for, [..., head_dim], in float32."""
    parts = rows[..., : spec.head_dim].split([len(part) for part in spec.parts], dim=-1)
    scales = scales_of(rows, spec.planes).split(1, dim=-1)
    return torch.cat([_hadamard(codes * scale) for codes, scale in zip(parts, scales, strict=True)], dim=-1)


def scales_of(rows: Tensor, planes: int) -> Tensor:
    """Return each row's scales, [..., 2 / planes]. They are finite exactly if all that went into the row was."""
    return rows[..., -scale_bytes(planes) :].clone(memory_format=torch.contiguous_format).view(torch.float32)


def _codes_and_scales(exact: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes of each row, and the bytes of its scale."""
    scales = exact.abs().amax(-1, keepdim=True).clamp_min(INT8_LEAST_PEAK) * (1 / INT8_MAX)
    return (exact / scales).round().nan_to_num().to(torch.int8), scales.view(torch.int8)


def _hadamard(x: Tensor) -> Tensor:
    """Apply the orthonormal Hadamard transform, which is its own inverse, to each run of channels."""
    size = hadamard_size(x.shape[-1])
    for stage in range(size.bit_length() - 1):
        low, high = x.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        x = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    return x * size**-0.5
