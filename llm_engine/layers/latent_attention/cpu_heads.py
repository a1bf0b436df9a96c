"""The kernels around the products of latent attention: they store the latents, and move the heads to and from slots.

A slot is one head of one token, as a row of the inputs and outputs of the heads' own matrices.
"""

import numpy as np

from llm_engine.backends.cpu.attention.rotary import hadamard, quantize, rotate
from llm_engine.backends.cpu.codegen.arrays import Array, scratch
from llm_engine.backends.cpu.codegen.flow import declare_tasks, loop, spans
from llm_engine.backends.cpu.codegen.values import Value
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.norm import normalise
from llm_engine.backends.cpu.pages import BLOCK, Page
from llm_engine.backends.cpu.rows import task_rows, token_of
from llm_engine.layers.moe.cpu_routing import EXPERT, FIRST_SLOT, SLOTS


def store_latents(
    isa: Instructions,
    task: Value,
    rows: Array,
    positions: Array,
    sequences: Array,
    tables: Array,
    pages: Array,
    source: Array,
    norm: Array,
    angles: Array,
    interleaved: bool,
    rank: int,
    dim: int,
    eps: float,
) -> None:
    """Norm each token's latent, rotate the key that follows it in `source`, and write both into the pool."""
    key = scratch(np.float32, dim)
    with task_rows(task, rows) as row:
        normalise(isa, source[row], norm, key, rank, eps)
        rotate(isa, source[row, rank], angles[row], key[rank], interleaved)
        position = positions[row].load()
        page, token = Page(pages[tables[sequences[row].load(), position // BLOCK].load(), 0]), position % BLOCK
        if page.int8:
            for kind, (first, size) in enumerate(((0, rank), (rank, dim - rank))):
                hadamard(key[first], size)
                for start, codes in quantize(isa, key[first], size, page.scale(kind, token)):
                    page.store_key(token, first + start, codes)
        else:
            for start, width in spans(dim, isa.lanes):
                page.store_key(token, start, pages.encode(key[start].load(width)))


def list_slots(_isa: Instructions, task: Value, rows: Array, slots: Array, groups: Array) -> None:
    """Give each head a run of slots, one for each row."""
    declare_tasks(task, 1)
    count = rows.load()
    with loop(0, slots.shape[1]) as head:
        for word, value in ((EXPERT, head), (FIRST_SLOT, head * count), (SLOTS, count)):
            groups[head, word].store(value)
        with loop(0, count) as row:
            slots[row, head].store(head * count + row)


def split_queries(
    isa: Instructions,
    task: Value,
    rows: Array,
    row_indices: Array | None,
    slots: Array,
    source: Array,
    out: Array,
    key_dim: int,
    rotary_dim: int,
) -> None:
    """Copy the part of each query head that does not turn to its slot. `source` has a row for every token."""
    with task_rows(task, rows) as row, loop(0, slots.shape[1]) as head:
        query = source[token_of(row, row_indices), head * (key_dim + rotary_dim)]
        _copy(isa, query, out[slots[row, head].load()], key_dim)


def join_queries(
    isa: Instructions,
    task: Value,
    rows: Array,
    row_indices: Array | None,
    slots: Array,
    source: Array,
    absorbed: Array,
    angles: Array,
    interleaved: bool,
    out: Array,
    key_dim: int,
    rotary_dim: int,
    rank: int,
    int8: bool,
) -> None:
    """Write the queries for the pool's rows, [1, rows, heads, dim]: the absorbed part, and then the rotated one."""
    with task_rows(task, rows) as row, loop(0, slots.shape[1]) as head:
        token, query = token_of(row, row_indices), out[0, row, head]
        _copy(isa, absorbed[slots[row, head].load()], query, rank)
        rotate(isa, source[token, head * (key_dim + rotary_dim) + key_dim], angles[token], query[rank], interleaved)
        if int8:
            hadamard(query, rank)
            hadamard(query[rank], rotary_dim)


def join_heads(isa: Instructions, task: Value, rows: Array, slots: Array, source: Array, out: Array, dim: int) -> None:
    """Put the slots of each row's heads side by side."""
    with task_rows(task, rows) as row, loop(0, slots.shape[1]) as head:
        _copy(isa, source[slots[row, head].load()], out[row, head * dim], dim)


def _copy(isa: Instructions, source: Array, out: Array, size: int) -> None:
    for start, width in spans(size, isa.lanes):
        out[start].store(source[start].load(width))
