"""Compute causal attention over the paged KV pool, with sliding windows and soft caps.

Keys are read in tiles that begin at multiples of the tile's length, counted from the start of the sequence. For a
decoding token, tile t belongs to split t % `_SPLITS`, and a second kernel merges the splits. So the order of each sum
depends only on the token's position, and a decode launch has the same grid at every length, as a CUDA graph needs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_SPLITS = 16
_KEY_TILE_BYTES = 16 * 1024  # Keys, values and queries must fit in 99 KiB of shared memory, with a tile read ahead.
_LOG2_E = tl.constexpr(1.4426950408889634)


class Work(NamedTuple):
    """These int32 tensors say what a step's tokens attend to.

    A span is a run of one sequence's tokens: its first token in the batch, its length, its first position, and the row
    of `tables` that holds the sequence's blocks for the first layer group. The other groups' rows follow that one.
    """

    decode_spans: Tensor  # [spans, 4], each of one token
    prefill_spans: Tensor  # [spans, 4], each of at most `span_tokens`
    tables: Tensor  # [rows * width]
    width: Tensor  # [1]


def span_tokens(sharing: int, head_dim: int, dtype: torch.dtype) -> int:
    """Return the length of the longest prefill span, if `sharing` query heads share a KV head."""
    return max(1, 2 * _key_tile(head_dim, dtype) // sharing)


def paged_attention(
    queries: Tensor,  # [tokens, heads, head_dim], contiguous
    keys: Tensor,  # one layer's pages: [blocks, block_size, kv_heads, head_dim]
    values: Tensor,
    work: Work,
    group: int,
    window: int | None,
    scale: float,
    cap: float | None,
) -> Tensor:
    """Return the attention of each query, whose own key and value must be in the pool already."""
    _, heads, head_dim = queries.shape
    _, page, kv_heads, _ = keys.shape
    sharing, columns, out = heads // kv_heads, _padded(head_dim), torch.empty_like(queries)
    inputs = queries, keys, values, work.tables, work.width, group, scale
    shape = kv_heads, sharing, head_dim, columns, page, window, cap, _key_tile(head_dim, queries.dtype)
    if spans := len(work.prefill_spans):
        rows = _padded(span_tokens(sharing, head_dim, queries.dtype) * sharing)
        _attend[spans * kv_heads, 1](
            *inputs, work.prefill_spans, out, None, *shape, rows, 1, num_warps=8 if rows >= 128 else 4, num_stages=2
        )
    if spans := len(work.decode_spans):
        parts = torch.empty(spans, heads, _SPLITS, head_dim, dtype=torch.float32, device=out.device)
        log_sums = torch.empty(spans, heads, _SPLITS, dtype=torch.float32, device=out.device)
        _attend[spans * kv_heads, _SPLITS](
            *inputs, work.decode_spans, parts, log_sums, *shape, _padded(sharing), _SPLITS, num_warps=4, num_stages=2
        )
        _merge_splits[spans, heads](parts, log_sums, work.decode_spans, out, heads, head_dim, columns, _SPLITS)
    return out


def _padded(size: int) -> int:
    """Round up to a size that a tile of a matrix product can have."""
    return max(16, triton.next_power_of_2(size))


def _key_tile(head_dim: int, dtype: torch.dtype) -> int:
    return min(64, _KEY_TILE_BYTES // (_padded(head_dim) * dtype.itemsize))


@triton.jit(do_not_specialize=["group"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tables: tl.tensor,
    width: tl.tensor,
    group: int,
    scale: float,
    spans: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A program handles one split of one KV head for one span. Its rows are each token's query heads in turn."""
    span = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    split = tl.program_id(1)
    first_token, tokens = tl.load(spans + 4 * span), tl.load(spans + 4 * span + 1)
    first_position = tl.load(spans + 4 * span + 2)
    table = tables + (tl.load(spans + 4 * span + 3) + group) * tl.load(width)
    start, end = 0, first_position + tokens
    if WINDOW is not None:
        start = tl.maximum(first_position - WINDOW + 1, 0)
    first_key = (start // KEYS + (split + SPLITS - start // KEYS % SPLITS) % SPLITS) * KEYS

    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    live = rows < tokens * SHARING
    offsets, heads = tl.minimum(rows // SHARING, tokens - 1), kv_head * SHARING + rows % SHARING
    places = (first_token + offsets).to(tl.int64) * (KV_HEADS * SHARING) + heads
    part_places = (span.to(tl.int64) * (KV_HEADS * SHARING) + heads) * SPLITS + split
    if first_key < end:
        q = tl.load(queries + places[:, None] * HEAD_DIM + columns, columns < HEAD_DIM, 0.0)
        positions = (first_position + offsets)[:, None]
        peak = tl.full((ROWS,), -1e30, tl.float32)  # It is finite, so that a row may see nothing of a tile.
        total = tl.full((ROWS,), 0.0, tl.float32)
        mixed = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        for tile in range(first_key, end, SPLITS * KEYS):
            key_positions = tile + tl.arange(0, KEYS)
            held = (key_positions >= start) & (key_positions < end)  # Any other slot may hold a NaN.
            slots = tl.load(table + key_positions // PAGE, held, 0).to(tl.int64) * PAGE + key_positions % PAGE
            addresses = ((slots * KV_HEADS + kv_head) * HEAD_DIM)[:, None] + columns
            readable = held[:, None] & (columns < HEAD_DIM)
            scores = tl.dot(q, tl.trans(tl.load(keys + addresses, readable, 0.0)), input_precision="ieee")
            if CAP is None:
                scores *= scale * _LOG2_E
            else:
                scores = (1 - 2 / (tl.exp(scores * (2 * scale / CAP)) + 1)) * (CAP * _LOG2_E)  # This is a tanh.
            visible = key_positions[None, :] <= positions
            if WINDOW is not None:
                visible &= key_positions[None, :] > positions - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            v = tl.load(values + addresses, readable, 0.0)
            mixed = tl.dot(shares.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
            total, peak = total * decay + tl.sum(shares, 1), new_peak
        targets = places
        if SPLITS > 1:
            targets = part_places
            tl.store(log_sums + part_places, peak + tl.log2(total), live)
        stored = live[:, None] & (columns < HEAD_DIM)
        tl.store(out + targets[:, None] * HEAD_DIM + columns, mixed / total[:, None], stored)
    elif SPLITS > 1:
        tl.store(log_sums + part_places, float("-inf"), live)


@triton.jit
def _merge_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A program weighs the splits of one query head by their shares of the softmax."""
    span, head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, COLUMNS)
    splits = (span * HEADS + head) * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_sums + splits)
    written = (logs != float("-inf"))[:, None] & (columns < HEAD_DIM)[None, :]
    mixed = tl.load(parts + splits[:, None] * HEAD_DIM + columns[None, :], written, 0.0)
    shares = tl.exp2(logs - tl.max(logs))
    target = out + (tl.load(spans + 4 * span).to(tl.int64) * HEADS + head) * HEAD_DIM
    tl.store(target + columns, tl.sum(mixed * shares[:, None], 0) / tl.sum(shares), columns < HEAD_DIM)
