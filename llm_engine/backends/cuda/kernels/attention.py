"""Compute causal attention over the paged KV pool, with sliding windows and soft caps.

Keys are read in tiles that begin at multiples of the tile's length, counted from the start of the sequence. For a
decoding token, the tiles go in turn to as many splits as their number calls for, and a second kernel merges those. So
the order of each sum depends only on the token's position. A program takes one split or several, which gives a decode
launch the same grid at every length, as a CUDA graph needs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_SPLITS = 32
_FEW_SPLITS = tl.constexpr(8)  # Up to this many tiles, each is a split.
_SPLIT_TILES = tl.constexpr(4)  # Further splits are added only for this many tiles each.
_DECODE_PROGRAMS = 2048  # These fill a GPU. More would mostly find that their token has no split for them.
_MIN_PROGRAMS = 4  # for each KV head of a decoding token, so that one long context does not hold up a large batch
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
    key_tile = _key_tile(head_dim, queries.dtype)
    shape = kv_heads, sharing, head_dim, columns, page, window, cap, key_tile
    if spans := len(work.prefill_spans):
        rows = _padded(span_tokens(sharing, head_dim, queries.dtype) * sharing)
        # Four warps are quicker than eight, as long as the queries and their sums fit in their registers.
        warps = 8 if rows >= 128 and (rows * columns > 128 * 128 or queries.dtype == torch.float32) else 4
        _attend[spans * kv_heads, 1](
            *inputs, work.prefill_spans, out, None, *shape, rows, 1, num_warps=warps, num_stages=2
        )
    if spans := len(work.decode_spans):
        parts = torch.empty(spans, heads, _MAX_SPLITS, head_dim, dtype=torch.float32, device=out.device)
        log_sums = torch.empty(spans, heads, _MAX_SPLITS, dtype=torch.float32, device=out.device)
        programs = min(_MAX_SPLITS, max(_MIN_PROGRAMS, _DECODE_PROGRAMS // (spans * kv_heads)))
        rows = _padded(sharing)
        _attend[spans * kv_heads, programs](
            *inputs, work.decode_spans, parts, log_sums, *shape, rows, _MAX_SPLITS, num_warps=4, num_stages=2
        )
        sizes = heads, head_dim, columns, window, key_tile, _MAX_SPLITS
        _merge_splits[spans, heads](parts, log_sums, work.decode_spans, out, *sizes, num_warps=1)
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
    MAX_SPLITS: tl.constexpr,
) -> None:
    """A program handles some splits of one KV head for one span. Its rows are each token's query heads in turn."""
    span = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    first_token, tokens = tl.load(spans + 4 * span), tl.load(spans + 4 * span + 1)
    first_position = tl.load(spans + 4 * span + 2)
    table = tables + (tl.load(spans + 4 * span + 3) + group) * tl.load(width)
    start, end = _first_seen(first_position, WINDOW), first_position + tokens
    first_key = start // KEYS * KEYS

    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    live = rows < tokens * SHARING
    offsets, heads = tl.minimum(rows // SHARING, tokens - 1), kv_head * SHARING + rows % SHARING
    places = (first_token + offsets).to(tl.int64) * (KV_HEADS * SHARING) + heads
    stored = live[:, None] & (columns < HEAD_DIM)
    q = tl.load(queries + places[:, None] * HEAD_DIM + columns, columns < HEAD_DIM, 0.0)
    # The peak is finite, so that a row may see nothing of a tile.
    empty = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    context = q, keys + kv_head * HEAD_DIM, values + kv_head * HEAD_DIM, table, first_position + offsets, start, end
    if MAX_SPLITS > 1:
        splits = _count_splits(first_position, WINDOW, KEYS, MAX_SPLITS)
        for split in range(tl.program_id(1), splits, tl.num_programs(1)):
            own_keys = first_key + split * KEYS, end
            peak, total, mixed = _add_tiles(
                empty, context, own_keys, splits, scale, KV_HEADS, HEAD_DIM, COLUMNS, PAGE, WINDOW, CAP, KEYS, True
            )
            parts = (span.to(tl.int64) * (KV_HEADS * SHARING) + heads) * MAX_SPLITS + split
            tl.store(log_sums + parts, peak + tl.log2(total), live)
            tl.store(out + parts[:, None] * HEAD_DIM + columns, mixed / total[:, None], stored)
    else:
        # Every row sees the whole of the tiles from `open_start` to `open_end`, so those need no mask.
        open_start = tl.cdiv(_first_seen(end - 1, WINDOW), KEYS) * KEYS
        open_end = tl.maximum((first_position + 1) // KEYS * KEYS, open_start)
        bounds, sums = (first_key, open_start, open_end, end), empty
        for run in tl.static_range(1 if WINDOW is None else 0, 3):
            own_keys = bounds[run], bounds[run + 1]
            sums = _add_tiles(
                sums, context, own_keys, 1, scale, KV_HEADS, HEAD_DIM, COLUMNS, PAGE, WINDOW, CAP, KEYS, run != 1
            )
        peak, total, mixed = sums
        tl.store(out + places[:, None] * HEAD_DIM + columns, mixed / total[:, None], stored)


@triton.jit
def _add_tiles(
    sums: tl.tuple,
    context: tl.tuple,
    own_keys: tl.tuple,  # the first of them, and their end
    tile_step: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Add tiles of keys to each row's running softmax: its largest score, its sum of weights and its mixed values."""
    peak, total, mixed = sums
    q, keys, values, table, positions, start, end = context
    columns = tl.arange(0, COLUMNS)[None, :]
    for tile in range(own_keys[0], own_keys[1], tile_step * KEYS):
        key_positions = tile + tl.arange(0, KEYS)
        held = tl.full((KEYS,), True, tl.int1)
        if MASKED:
            held = (key_positions >= start) & (key_positions < end)  # Any other slot may hold a NaN.
        slots = tl.load(table + key_positions // PAGE, held, 0).to(tl.int64) * PAGE + key_positions % PAGE
        addresses = (slots * (KV_HEADS * HEAD_DIM))[:, None] + columns
        readable = held[:, None] & (columns < HEAD_DIM)
        scores = tl.dot(q, tl.trans(tl.load(keys + addresses, readable, 0.0)), input_precision="ieee")
        factor = scale * _LOG2_E  # It is applied after the mask, so that a tile rounds alike with and without one.
        if CAP is not None:
            scores = 1 - 2 / (tl.exp(scores * (2 * scale / CAP)) + 1)  # This is a tanh.
            factor = CAP * _LOG2_E
        if MASKED:
            visible = key_positions[None, :] <= positions[:, None]
            if WINDOW is not None:
                visible &= key_positions[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
        shares, decay = tl.exp2(scores * factor - new_peak[:, None]), tl.exp2(peak - new_peak)
        v = tl.load(values + addresses, readable, 0.0)
        mixed = tl.dot(shares.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        total, peak = total * decay + tl.sum(shares, 1), new_peak
    return peak, total, mixed


@triton.jit
def _first_seen(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return position * 0 if WINDOW is None else tl.maximum(position - WINDOW + 1, 0)


@triton.jit
def _count_splits(position: tl.tensor, WINDOW: tl.constexpr, KEYS: tl.constexpr, MAX_SPLITS: tl.constexpr) -> tl.tensor:
    tiles = position // KEYS - _first_seen(position, WINDOW) // KEYS + 1
    return tl.minimum(tl.minimum(tiles, MAX_SPLITS), tl.maximum(tiles // _SPLIT_TILES, _FEW_SPLITS))


@triton.jit
def _merge_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """A program weighs the splits of one query head by their shares of the softmax."""
    span, head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, COLUMNS)
    first, splits = (span * HEADS + head) * MAX_SPLITS, tl.arange(0, MAX_SPLITS)
    count = _count_splits(tl.load(spans + 4 * span + 2), WINDOW, KEYS, MAX_SPLITS)
    peak = tl.max(tl.load(log_sums + first + splits, splits < count, float("-inf")))
    total, mixed = 0.0, tl.zeros((COLUMNS,), tl.float32)
    for first_split in range(0, count, _FEW_SPLITS):
        for offset in tl.static_range(_FEW_SPLITS):  # Unrolled, these loads are all under way at once.
            split = first_split + offset
            share = tl.exp2(tl.load(log_sums + first + split, split < count, float("-inf")) - peak)
            written = columns < tl.where(split < count, HEAD_DIM, 0)
            mixed += share * tl.load(parts + (first + split) * HEAD_DIM + columns, written, 0.0)
            total += share
    target = out + (tl.load(spans + 4 * span).to(tl.int64) * HEADS + head) * HEAD_DIM
    tl.store(target + columns, mixed / total, columns < HEAD_DIM)
