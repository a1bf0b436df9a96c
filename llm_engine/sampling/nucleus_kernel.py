"""Apply top-p to whole rows on a GPU, without sorting them.

Floats that are not negative order as their bits do. So the least weight that a row keeps is found a few bits at a time:
a launch adds up the candidates by their next digit, and the next launch sees in which digit top-p is reached.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_DIGIT_BITS = 3
_BLOCK = 4096  # A program takes this many weights of a row.
_WARPS = 4


def keep_nucleus(weights: Tensor, top_p: Tensor) -> Tensor:
    """Zero all but the fewest weights that make up each row's `top_p`. Of equal weights, the lowest ids stay.

    `weights` is a contiguous float32 [rows, vocab] of values from 0 to 1, and `top_p` is float64 [rows, 1].
    """
    rows, vocab = weights.shape
    blocks, passes = triton.cdiv(vocab, _BLOCK), triton.cdiv(30, _DIGIT_BITS)  # The bits of 1.0 are under 2^30.
    masses = weights.new_empty(passes, rows, blocks, 1 << _DIGIT_BITS)
    prefixes = weights.new_empty(passes, rows, dtype=torch.int32)
    missing = weights.new_empty(passes, rows, dtype=torch.float64)
    kept = torch.empty_like(weights)
    sizes = vocab, _BLOCK, triton.next_power_of_2(blocks), _DIGIT_BITS, passes
    for index in range(passes + 1):
        out = kept if index == passes else None
        _search[blocks, rows](weights, top_p, masses, prefixes, missing, out, index, *sizes, num_warps=_WARPS)
    return kept


@triton.jit(do_not_specialize=["index"])
def _search(
    weights: tl.tensor,
    top_p: tl.tensor,
    masses: tl.tensor,  # [passes, rows, blocks, digits]: the sum of a block's candidates that have each next digit
    prefixes: tl.tensor,  # [passes, rows]: the digits that are known, with which all candidates begin
    missing: tl.tensor,  # [passes, rows]: how much of top-p the weights above the candidates leave to them
    out: tl.tensor,  # It is given after the last pass, when the candidates all equal the least weight.
    index: int,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    DIGIT_BITS: tl.constexpr,
    PASSES: tl.constexpr,
) -> None:
    DIGITS: tl.constexpr = 1 << DIGIT_BITS
    block, blocks, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    ids, digits = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, DIGITS)
    places = row.to(tl.int64) * VOCAB + ids
    own = tl.load(weights + places, ids < VOCAB, 0.0)
    state, last_state = index * tl.num_programs(1) + row, (index - 1) * tl.num_programs(1) + row

    # Every program of a row draws the same conclusion from the last pass.
    all_blocks = tl.arange(0, PADDED_BLOCKS)[:, None]
    counted = all_blocks < tl.where(index > 0, blocks, 0)
    by_block = tl.load(masses + (last_state * blocks + all_blocks) * DIGITS + digits[None, :], counted, 0.0)
    by_digit = tl.sum(by_block.to(tl.float64), 0)
    needed = tl.where(index > 1, tl.load(missing + last_state, index > 1, 0.0), tl.load(top_p + row) * tl.sum(by_digit))
    above = tl.sum(tl.where(digits[None, :] > digits[:, None], by_digit[None, :], 0.0), 1)
    # Rounding may leave all the digits a little short of what is needed. The lowest that has any weight then serves.
    digit = tl.min(tl.where((by_digit > 0) & ((above < needed) | (above == 0)), digits, DIGITS - 1))
    needed -= tl.sum(tl.where(digits == digit, above, 0.0))
    prefix = tl.where(index > 0, tl.load(prefixes + last_state, index > 0, 0) * DIGITS + digit, 0)

    if out is None:
        tl.store(prefixes + state, prefix, block == 0)
        tl.store(missing + state, needed, block == 0)
        next_digits = (own.to(tl.int32, bitcast=True) >> (PASSES - 1 - index) * DIGIT_BITS) - prefix * DIGITS
        for each in tl.static_range(DIGITS):
            tl.store(masses + (state * blocks + block) * DIGITS + each, tl.sum(tl.where(next_digits == each, own, 0.0)))
    else:
        least = prefix.to(tl.float32, bitcast=True)
        earlier = tl.sum(tl.where((all_blocks < block) & (digits[None, :] == digit), by_block, 0.0), 1)
        earlier_ties = tl.sum(tl.floor(earlier.to(tl.float64) / least.to(tl.float64) + 0.5))
        ties_left = tl.maximum(tl.ceil(needed / least.to(tl.float64)), 1.0) - earlier_ties
        is_tie = own == least
        is_kept = (own > least) | (is_tie & (tl.cumsum(is_tie.to(tl.float32)) <= ties_left.to(tl.float32)))
        tl.store(out + places, tl.where(is_kept, own, 0.0), ids < VOCAB)
