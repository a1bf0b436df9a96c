"""Take the QKV projection's output through head norms and rotary embedding (RoPE) into the KV pool."""

from collections.abc import Iterator

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array, scratch
from llm_engine.backends.cpu.codegen.flow import Variable, declare_tasks, loop, spans
from llm_engine.backends.cpu.codegen.values import (
    F32,
    F64,
    I8,
    I32,
    Index,
    Value,
    constant,
    intrinsic,
    lane_numbers,
    maximum,
    select,
)
from llm_engine.backends.cpu.functions import ROUNDER, reduce
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.norm import normalise
from llm_engine.backends.cpu.pages import BLOCK, KEYS, VALUES, Page
from llm_engine.backends.cpu.rows import task_span, token_of
from llm_engine.cache.layout import INT8_LEAST_PEAK, INT8_MAX, hadamard_size


def find_angles(
    _isa: Instructions,
    task: Value,
    rows: Array,
    positions: Array,
    frequencies: Array,
    scale: float,
    out: Array,
    axes: Array | None = None,
) -> None:
    """Fill `out`, [tokens, 2 (cos, sin), frequencies], once a step for all the layers.

    With `axes`, the positions are [axes, tokens], and each frequency takes those of its own axis.
    """
    declare_tasks(task, rows.load())
    with loop(0, out.shape[2]) as index:
        own_positions = positions if axes is None else positions[axes[index].load()]
        position = own_positions[task].load().convert("sitofp", F32)
        # The angle is rounded to float32, as it was when the model was trained.
        angle = (position * frequencies[index].load()).convert("fpext", F64)
        for place, name in enumerate(("cos", "sin")):
            out[task, place, index].store(intrinsic(name, angle).convert("fptrunc", F32) * scale)


def rotate_and_store(
    isa: Instructions,
    task: Value,
    rows: Array,
    positions: Array,
    sequences: Array,
    tables: Array,
    qkv: Array,
    queries: Array,
    pages: Array,
    dim: int,
    angles: Array | None = None,
    query_norm: Array | None = None,
    key_norm: Array | None = None,
    eps: float = 0.0,
) -> None:
    """Write `queries`, [tokens, query heads of a KV head, dim] for each KV head, and the tokens' K and V."""
    kv_heads, group = pages.shape[1], queries.shape[2]
    rotated = scratch(np.float32, dim)

    def prepare(head: Array, norm: Array | None, row: Value, out: Array) -> None:
        _norm_and_rotate(isa, head, norm, None if angles is None else angles[row], out, dim, eps)

    own_rows = task_span(task, rows)
    with loop(0, kv_heads) as head, loop(*own_rows) as row:  # A prompt's tokens share a page while it is in the cache.
        position = positions[row].load()
        page = Page(pages[tables[sequences[row].load(), position // BLOCK].load(), head])
        key, value = (qkv[row, (kv_heads * (group + kind) + head) * dim] for kind in (0, 1))
        prepare(key, key_norm, row, rotated)
        if page.int8:
            hadamard(rotated, dim)
            for kind, own, store in ((KEYS, rotated, page.store_key), (VALUES, value, page.store_value)):
                for start, codes in quantize(isa, own, dim, page.scale(kind, position % BLOCK)):
                    store(position % BLOCK, start, codes)
        else:
            for start, width in spans(dim, isa.lanes):
                page.store_key(position % BLOCK, start, pages.encode(rotated[start].load(width)))
                page.store_value(position % BLOCK, start, pages.encode(value[start].load(width)))
        with loop(0, group) as member:
            prepare(qkv[row, (head * group + member) * dim], query_norm, row, rotated)
            _store_query(isa, rotated, queries[head, row, member], dim, page.int8)


def rotate_queries(
    isa: Instructions,
    task: Value,
    rows: Array,
    row_indices: Array | None,
    source: Array,
    angles: Array,
    norm: Array | None,
    queries: Array,
    kv_heads: int,
    dim: int,
    eps: float,
    int8: bool,
) -> None:
    """Write only `queries`, for a layer that has no KV of its own. Row i of `source` is the token `row_indices[i]`."""
    declare_tasks(task, rows.load())
    token = token_of(task, row_indices)
    group, rotated = queries.shape[2], scratch(np.float32, dim)
    with loop(0, kv_heads) as head, loop(0, group) as member:
        _norm_and_rotate(isa, source[task, (head * group + member) * dim], norm, angles[token], rotated, dim, eps)
        _store_query(isa, rotated, queries[head, token, member], dim, int8)


def _store_query(isa: Instructions, rotated: Array, out: Array, dim: int, int8: bool) -> None:
    """Round a query to the operands' type. For int8 keys, it first takes their transform."""
    if int8:
        hadamard(rotated, dim)
    for start, width in spans(dim, isa.lanes):
        out[start].store(rotated[start].load(width))


def _norm_and_rotate(
    isa: Instructions, head: Array, norm: Array | None, angles: Array | None, out: Array, dim: int, eps: float
) -> None:
    """Norm one query or key head in place, and rotate it into `out` by its token's `angles`."""
    if norm is not None:
        normalise(isa, head, norm, head, dim, eps)
    half = 0 if angles is None else angles.shape[1]  # The channels after the first 2 * half do not turn.
    if angles is not None:
        rotate(isa, head, angles, out)
    for start, width in spans(dim - 2 * half, isa.lanes):
        out[start + 2 * half].store(head[start + 2 * half].load(width))


def rotate(isa: Instructions, source: Array, angles: Array, out: Array, interleaved: bool = False) -> None:
    """Rotate two channels by each of a token's `angles`. Of interleaved channels, the even ones come out first."""
    half = angles.shape[1]
    for start, width in spans(half, isa.lanes):
        cos, sin = angles[0, start].load(width), angles[1, start].load(width)
        if interleaved:
            pairs = source[2 * start].load(2 * width)
            low, high = (pairs.shuffle(list(range(place, 2 * width, 2))) for place in (0, 1))
        else:
            low, high = source[start].load(width), source[start + half].load(width)
        out[start].store(low * cos - high * sin)
        out[start + half].store(high * cos + low * sin)


def hadamard(head: Array, dim: int) -> None:
    """Apply the orthonormal Hadamard transform in place. Done to a query and to a key, it keeps their product."""
    size = hadamard_size(dim)
    with loop(0, dim, size) as start:
        x = head[start].load(size)
        for stage in range(size.bit_length() - 1):
            signs = select((lane_numbers(size) & 1 << stage).equals(0), constant(1.0, size), -1.0)
            x = x.shuffle([lane ^ 1 << stage for lane in range(size)]) + x * signs
        head[start].store(x * size**-0.5)


def quantize(isa: Instructions, row: Array, dim: int, scale_out: Array) -> Iterator[tuple[Index, Value]]:
    """Write a row's scale in the format of `cache/layout.py`, and yield (first channel, codes) within a loop."""
    scale = _peak(isa, row, dim) * (1 / INT8_MAX)
    scale_out.store(scale)
    for start, width in spans(dim, isa.lanes):
        yield start, (row[start].load(width) / scale + ROUNDER).convert("bitcast", I32).convert("trunc", I8)


def _peak(isa: Instructions, row: Array, dim: int) -> Value:
    """Return the largest magnitude. The bits are compared as integers, so that a NaN wins and reaches the scale."""
    peaks = Variable(constant(INT8_LEAST_PEAK, isa.lanes).convert("bitcast", I32))
    for start, width in spans(dim, isa.lanes):
        magnitudes = row[start].load_bits(width) << 1 >> 1
        peaks.set(maximum(peaks.get(), magnitudes.shuffle([min(lane, width) for lane in range(isa.lanes)])))
    return reduce(maximum, peaks.get()).convert("bitcast", F32)
