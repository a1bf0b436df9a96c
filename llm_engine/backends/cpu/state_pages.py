"""Recurrent state lies in the pages of the KV pool as float32. Kernels copy it out, work on it, and copy it back."""

from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import Repeat, Variable, loop
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.codegen.values import VOID, Index, Value, call, minimum
from llm_engine.backends.cpu.host import Instructions
from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import FLOAT_BYTES
from llm_engine.spec.batch import Ints


@dataclass(frozen=True)
class LayerState:
    """In generated code, this is one KV head's share of one layer's state: a vector that is spread over pages."""

    pages: Array  # [blocks, layers of a block, KV heads, floats]
    blocks: Array  # of the sequence's state
    first_page: Index
    head: Value

    def copy(self, start: Index, count: int, flat: Array, reading: bool) -> None:
        """Copy `count` floats, from `start` on, into `flat` or out of it."""
        _, per_block, _, page_floats = self.pages.shape
        done = Variable(0)
        with Repeat() as repeat:
            repeat.leave_if(done.get() >= count)
            page = (done.get() + start) // page_floats + self.first_page
            inside = (done.get() + start) % page_floats
            run = minimum(count - done.get(), page_floats - inside)
            paged = self.pages[self.blocks[page // per_block].load(), page % per_block, self.head, inside]
            target, source = (flat[done.get()], paged) if reading else (paged, flat[done.get()])
            pointers = (Value(target.pointer), Value(source.pointer))
            volatile = Value(ir.IntType(1)(0))
            call("llvm.memcpy.p0.p0.i64", VOID, *pointers, run * FLOAT_BYTES, volatile)
            done.set(done.get() + run)


class PagedState:
    """Views a pool's pages as recurrent state, and copies that to and from the chunks of a store."""

    def __init__(self, isa: Instructions, layout: KVLayout, kv_pages: np.ndarray) -> None:
        self._isa, self._head_bytes = isa, layout.state_head_bytes
        self._layers = tuple((layout.state_pages[layer].start, own.head_floats) for layer, own in layout.state.items())
        self.pages = kv_pages.reshape(*kv_pages.shape[:3], -1).view(np.float32)
        assert self.pages[0, 0, 0].nbytes == layout.page_bytes, "state would overwrite the zeros that pad a head"

    def transfer(self, blocks: Ints, heads: range, buffer: memoryview, reading: bool) -> bool:
        """Copy a state into `buffer` or out of it. Return whether all that was read is finite."""
        if buffer.nbytes != len(heads) * self._head_bytes:
            raise ValueError(f"{buffer.nbytes} bytes are not the recurrent state of {len(heads)} heads")
        flat = np.frombuffer(buffer, np.float32)
        Call(
            transfer_state,
            self._isa,
            heads=np.array([heads.start, len(heads)], np.int64),
            blocks=np.array(blocks, np.int32),
            pages=self.pages,
            flat=flat,
            layers=self._layers,
            reading=reading,
        )()
        return not reading or bool(np.isfinite(flat).all())


def transfer_state(
    _isa: Instructions,
    _task: Value,
    heads: Array,
    blocks: Array,
    pages: Array,
    flat: Array,
    layers: tuple[tuple[int, int], ...],
    reading: bool,
) -> None:
    """Copy between the pool and `flat`, [heads, floats of all layers]. A layer is its first page and its floats."""
    head_floats = sum(floats for _, floats in layers)
    with loop(0, heads[1].load()) as head:
        offset = 0
        for first_page, floats in layers:
            state = LayerState(pages, blocks, first_page, heads[0].load() + head)
            state.copy(0, floats, flat[head * head_floats + offset], reading)
            offset += floats
