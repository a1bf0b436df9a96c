"""Apply RMS norms: to the residual stream with a sublayer's result added, and to part of a projection."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def add_and_norm(
    hidden: Tensor,
    delta: Tensor | None,
    delta_weight: Tensor | None,
    weight: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    delta_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return `hidden + delta * delta_scale` in float32, and its RMS norm in `dtype`. All are contiguous [tokens, size].

    With a `delta_weight`, `delta` goes through an RMS norm of its own first. Without a `weight`, the sum is
    returned in `dtype` as it is.
    """
    tokens, size = hidden.shape
    total, normed = torch.empty_like(hidden), torch.empty_like(hidden, dtype=dtype)
    block = triton.next_power_of_2(size)
    warps = min(16, max(1, block // 256))
    _add_and_norm[(tokens,)](
        hidden, delta, delta_weight, weight, total, normed, eps, delta_scale, size, block, num_warps=warps
    )
    return total, normed


@triton.jit
def _add_and_norm(
    hidden: tl.tensor,
    delta: tl.tensor,
    delta_weight: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    eps: float,
    DELTA_SCALE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    row = tl.program_id(0).to(tl.int64) * SIZE + columns
    x = tl.load(hidden + row, inside, 0.0)
    if weight is not None:
        factors = tl.load(weight + columns, inside, 0.0)
    if delta is not None:
        added = tl.load(delta + row, inside, 0.0).to(tl.float32)
        if delta_weight is not None:
            added *= tl.rsqrt(tl.sum(added * added) / SIZE + eps) * tl.load(delta_weight + columns, inside, 0.0)
        x += added * DELTA_SCALE
    tl.store(total + row, x, inside)
    if weight is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * factors
    tl.store(normed + row, x, inside)


def norm_in_place(x: Tensor, weight: Tensor, eps: float) -> None:
    """Replace each row of `x`, [tokens, size], with its RMS norm. It may be some columns of a wider tensor."""
    tokens, size = x.shape
    _norm_in_place[(tokens,)](x, weight, eps, x.stride(0), size, triton.next_power_of_2(size))


@triton.jit
def _norm_in_place(
    rows: tl.tensor, weight: tl.tensor, eps: float, STRIDE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    row = rows + tl.program_id(0).to(tl.int64) * STRIDE + columns
    x = tl.load(row, inside, 0.0).to(tl.float32)
    tl.store(row, x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * tl.load(weight + columns, inside, 0.0), inside)
