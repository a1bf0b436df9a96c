"""Gather many chunks of KV from the paged pool into one buffer, or scatter them back."""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.cache.spec import KVDType, scale_bytes

CHUNK_FIELDS = 6
"""A chunk is described by its first row in the buffer, first slot index, tokens, layers, first head and heads."""

_TOKENS = 32


def copy_chunks(
    pool: Tensor,  # int16 [layers, planes, slots, heads, words]
    buffer: Tensor,  # int16; each chunk is [layers, planes, heads, tokens, words]
    chunks: Tensor,  # int64 [chunks, CHUNK_FIELDS]
    slots: Tensor,  # int64 [the tokens of all chunks]; -1 is skipped
    most_tokens: int,
    not_finite: Tensor | None,  # int16 [chunks]
    dtype: KVDType,
) -> None:
    """Scatter the buffer if `not_finite` is None. Otherwise gather, and set the flag of each chunk that needs it."""
    layers, planes, pool_slots, heads, words = pool.shape
    # Which words of a row hold the exponent of a float (the first, and the stride), and its mask. A float is not
    # finite if all those bits are set. In an int8 row, only the scales are floats.
    exponents = {
        "bfloat16": (0, 1, 0x7F80),
        "float16": (0, 1, 0x7C00),
        "float32": (1, 2, 0x7F80),
        "int8": (words - scale_bytes(planes) // 2 + 1, 2, 0x7F80),
    }[dtype]
    grid = len(chunks), layers * planes * heads, triton.cdiv(most_tokens, _TOKENS)
    _copy_chunks[grid](
        pool, buffer, chunks, slots, not_finite, pool_slots, planes, heads, words, triton.next_power_of_2(words),
        _TOKENS, CHUNK_FIELDS, *exponents,
    )  # fmt: skip


@triton.jit(do_not_specialize=["pool_slots"], do_not_specialize_on_alignment=["chunks", "slots", "not_finite"])
def _copy_chunks(
    pool: tl.tensor,
    buffer: tl.tensor,
    chunks: tl.tensor,
    slots: tl.tensor,
    not_finite: tl.tensor,
    pool_slots: tl.tensor,
    PLANES: tl.constexpr,
    HEADS: tl.constexpr,
    WORDS: tl.constexpr,
    PADDED_WORDS: tl.constexpr,
    TOKENS: tl.constexpr,
    FIELDS: tl.constexpr,
    FIRST_EXPONENT: tl.constexpr,
    EXPONENT_STRIDE: tl.constexpr,
    EXPONENT_MASK: tl.constexpr,
) -> None:
    chunk = chunks + tl.program_id(0) * FIELDS
    first_row, first_slot, token_count = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2)
    layers, first_head, heads = tl.load(chunk + 3), tl.load(chunk + 4), tl.load(chunk + 5)
    plane = (tl.program_id(1) // HEADS).to(tl.int64)  # A plane is the keys, the values or the latents of a layer.
    head = tl.program_id(1) % HEADS
    tokens = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)
    own_tokens = tl.where((plane < PLANES * layers) & (head < heads), token_count, 0)
    slot = tl.load(slots + first_slot + tokens, tokens < own_tokens, -1)
    words = tl.arange(0, PADDED_WORDS)[None, :]
    inside = (slot >= 0)[:, None] & (words < WORDS)
    in_pool = pool + ((plane * pool_slots + slot) * HEADS + first_head + head)[:, None] * WORDS + words
    in_buffer = buffer + (first_row + (plane * heads + head) * token_count + tokens)[:, None] * WORDS + words
    if not_finite is None:
        tl.store(in_pool, tl.load(in_buffer, inside, 0), inside)
    else:
        values = tl.load(in_pool, inside, 0)
        tl.store(in_buffer, values, inside)
        is_exponent = (words >= FIRST_EXPONENT) & ((words - FIRST_EXPONENT) % EXPONENT_STRIDE == 0)
        found = is_exponent & ((values.to(tl.int32) & EXPONENT_MASK) == EXPONENT_MASK)
        tl.store(not_finite + tl.program_id(0), 1, tl.max(found.to(tl.int32)) > 0)
