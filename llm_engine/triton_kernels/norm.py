"""This kernel adds a sublayer's result to the residual stream, and norms the sum for the next sublayer."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def add_and_norm(
    hidden: Tensor, delta: Tensor | None, delta_weight: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return `hidden + delta` in float32, and its RMS norm in `dtype`. All are contiguous [tokens, size].

    With a `delta_weight`, `delta` goes through an RMS norm of its own first.
    """
    tokens, size = hidden.shape
    total, normed = torch.empty_like(hidden), torch.empty_like(hidden, dtype=dtype)
    block = triton.next_power_of_2(size)
    warps = min(16, max(1, block // 256))
    _add_and_norm[(tokens,)](hidden, delta, delta_weight, weight, total, normed, eps, size, block, num_warps=warps)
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
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    row = tl.program_id(0).to(tl.int64) * SIZE + columns
    x = tl.load(hidden + row, inside, 0.0)
    factors = tl.load(weight + columns, inside, 0.0)
    if delta is not None:
        added = tl.load(delta + row, inside, 0.0).to(tl.float32)
        if delta_weight is not None:
            added *= tl.rsqrt(tl.sum(added * added) / SIZE + eps) * tl.load(delta_weight + columns, inside, 0.0)
        x += added
    tl.store(total + row, x, inside)
    tl.store(normed + row, x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * factors, inside)
