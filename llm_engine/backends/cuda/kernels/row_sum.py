"""Add up each token's rows, in order: the splits of a product, or the results of its experts."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 512


def sum_rows(parts: Tensor, weights: Tensor | None, out: Tensor) -> None:
    """Fill `out`, [tokens, columns], with the float32 sums of `parts`, [tokens, rows, columns]. All are contiguous.

    `weights` is [tokens, rows], and multiplies the rows.
    """
    tokens, rows, columns = parts.shape
    _sum_rows[tokens, triton.cdiv(columns, _BLOCK)](parts, weights, out, rows, columns, _BLOCK)


@triton.jit(do_not_specialize=["rows"])
def _sum_rows(
    parts: tl.tensor, weights: tl.tensor, out: tl.tensor, rows: int, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, rows, 8):
        for offset in tl.static_range(8):  # Unrolled, these loads are all under way at once.
            row, exists = token * rows + first + offset, first + offset < rows
            part = tl.load(parts + row * COLUMNS + columns, columns < tl.where(exists, COLUMNS, 0), 0.0).to(tl.float32)
            if weights is not None:
                part *= tl.load(weights + row, exists, 0.0)
            total += part
    tl.store(out + token * COLUMNS + columns, total, columns < COLUMNS)
