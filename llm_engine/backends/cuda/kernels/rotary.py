"""Norm and rotate the query and key heads (RoPE), and write the keys and values into the KV pool."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def rotate_and_store(
    qkv: Tensor,  # [tokens, (heads + 2 kv_heads) * head_dim]
    positions: Tensor,  # [tokens]
    slots: Tensor,  # [tokens]
    keys: Tensor,  # one layer's pages: [blocks, block_size, kv_heads, head_dim]
    values: Tensor,
    frequencies: Tensor,  # float32; twice as many leading channels of a head turn
    scale: float,  # multiplies cos and sin
    query_norm: Tensor | None,  # float32 [head_dim]
    key_norm: Tensor | None,
    eps: float,
) -> Tensor:
    """Write each token's key and value into its slot, and return the queries, [tokens, heads, head_dim]."""
    kv_heads, head_dim = keys.shape[2:]
    tokens, heads = len(qkv), qkv.shape[1] // head_dim - 2 * kv_heads
    queries = torch.empty(tokens, heads, head_dim, dtype=qkv.dtype, device=qkv.device)
    _rotate_and_store[tokens, kv_heads](
        *(qkv, positions, slots, queries, keys, values, frequencies, scale, query_norm, key_norm, eps),
        KV_HEADS=kv_heads,
        SHARING=heads // kv_heads,
        HALF=head_dim // 2,
        TURNING=len(frequencies),
        ROWS=triton.next_power_of_2(heads // kv_heads),
        COLUMNS=triton.next_power_of_2(head_dim // 2),
        num_warps=1,
    )
    return queries


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    frequencies: tl.tensor,
    scale: float,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: float,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,  # the query heads for each KV head
    HALF: tl.constexpr,
    TURNING: tl.constexpr,  # the pairs of channels that turn
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program handles one KV head of one token, with the query heads that share it."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source = qkv + token * ((SHARING + 2) * KV_HEADS * 2 * HALF)
    target = (tl.load(slots + token).to(tl.int64) * KV_HEADS + kv_head) * (2 * HALF)
    columns = tl.arange(0, COLUMNS)
    angles = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + columns, columns < TURNING, 0.0)
    cos = tl.where(columns < TURNING, tl.cos(angles) * scale, 1.0)[None, :]
    sin = (tl.sin(angles) * scale)[None, :]

    first = kv_head * (SHARING * 2 * HALF)
    own_queries = queries + token * (SHARING * KV_HEADS * 2 * HALF) + first
    _rotate(source + first, own_queries, cos, sin, query_norm, eps, SHARING, HALF, TURNING, ROWS, COLUMNS)
    key = source + (SHARING * KV_HEADS + kv_head) * (2 * HALF)
    _rotate(key, keys + target, cos, sin, key_norm, eps, 1, HALF, TURNING, 1, COLUMNS)
    channels = tl.arange(0, 2 * COLUMNS)
    value = tl.load(key + KV_HEADS * 2 * HALF + channels, channels < 2 * HALF)
    tl.store(values + target + channels, value, channels < 2 * HALF)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TURNING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Norm and rotate neighbouring heads. The channels that do not turn are paired too, with an angle of zero."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    low, high = columns, columns + HALF
    if TURNING < HALF:
        low = tl.where(columns < TURNING, columns, columns + TURNING)
        high = tl.where(columns < TURNING, columns + TURNING, columns + HALF)
    starts, inside = rows * (2 * HALF), (rows < HEADS) & (columns < HALF)
    first = tl.load(source + starts + low, inside, 0.0).to(tl.float32)
    second = tl.load(source + starts + high, inside, 0.0).to(tl.float32)
    if norm is not None:
        inverse = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        first *= inverse * tl.load(norm + low, columns < HALF, 0.0)
        second *= inverse * tl.load(norm + high, columns < HALF, 0.0)
    tl.store(target + starts + low, first * cos - second * sin, inside)
    tl.store(target + starts + high, second * cos + first * sin, inside)
