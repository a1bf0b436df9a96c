"""The KV pool of the CPU kernels, with the kernel that copies between it and the chunks of a store.

A page is the keys, then the values, of one head of one layer for one block of tokens. Both lie as the right-hand
side of their product wants them: the keys as [dim / pair, token, pair], and the values as [token / pair, dim, pair].
The head's size is padded to whole vectors with zeros that are never written. In an int8 page, the codes of the keys
and those of the values are each followed by their tokens' float32 scales. A page of latents has only keys, and in int8
two runs of scales after them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from llvmlite import ir

from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES, NUMPY_TYPES, Array
from llm_engine.backends.cpu.codegen.flow import Variable, finish, loop, spans, when
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.codegen.values import (
    I16,
    I32,
    I64,
    VOID,
    Index,
    Value,
    call,
    constant,
    lane_numbers,
    maximum,
    type_suffix,
    vector,
)
from llm_engine.backends.cpu.functions import reduce
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import discard_blocks, round_up, zeros
from llm_engine.backends.cpu.state_pages import PagedState
from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import KV, SCALE_BYTES, scale_bytes
from llm_engine.spec.batch import Ints

BLOCK = 16
KEYS, VALUES = 0, 1


class Page:
    """Finds a token's key and value within one page. Its loads and stores move bits unchanged."""

    def __init__(self, page: Array) -> None:
        self._page, self._pair, self.int8 = page, page.pair, page.dtype == np.int8
        self.planes = page.shape[0]
        self.dim = page.shape[1] // BLOCK - (scale_bytes(self.planes) if self.int8 else 0)

    def key(self, token: Index, dim: Index) -> Array:
        """Point at one channel of a token's key. `dim` must be the first of a pair."""
        return self._page[KEYS, dim * BLOCK + token * self._pair]

    def value(self, token: Index, dim: Index) -> Array:
        """Point at one channel of a token's value. `token` must be the first of a pair."""
        return self._page[VALUES, token * self.dim + dim * self._pair]

    def scale(self, kind: int, token: Index) -> Array:
        """Point at the scale of a token's key or value in an int8 page. Those of the later tokens follow it.

        In a page of latents, the two kinds are the latent and the rotary key.
        """
        plane, place = _scale_place(kind, self.planes)
        return _as_floats(self._page[plane, BLOCK * self.dim])[place * BLOCK + token]

    def load_key(self, token: Value, dim: Index, width: int) -> Value:
        word = ir.IntType(8 * self._pair * self._page.dtype.itemsize)
        pairs = [self.key(token, dim + at).load_bits(self._pair) for at in range(0, width, self._pair)]
        words = vector([pair.reinterpret(word, 1) for pair in pairs])
        return words.reinterpret(pairs[0].element, len(pairs) * self._pair).shuffle(list(range(width)))

    def store_key(self, token: Value, dim: Index, bits: Value) -> None:
        count = round_up(bits.lanes, self._pair)
        word = ir.IntType(8 * self._pair * self._page.dtype.itemsize)
        words = bits.shuffle(list(range(count))).reinterpret(word, count // self._pair)
        for lane in range(words.lanes):
            self.key(token, dim + lane * self._pair).store_bits(words.lane(lane))

    def load_value(self, token: Value, dim: Index, width: int) -> Value:
        if self._pair == 1:
            return self.value(token, dim).load_bits(width)
        pairs = self.value(token & -2, dim).load_bits(2 * width).reinterpret(I32, width)
        return (pairs >> (token % 2 * 16).convert("trunc", I32)).convert("trunc", I16)

    def store_value(self, token: Value, dim: Index, bits: Value) -> None:
        if self._pair == 1:
            self.value(token, dim).store_bits(bits)
            return
        # Another thread may be writing the pair's other token, so its half must not be touched.
        doubled = bits.shuffle([lane // 2 for lane in range(2 * bits.lanes)])
        own = (lane_numbers(doubled.lanes) % 2).equals((token % 2).convert("trunc", I32))
        target = Value(self.value(token & -2, dim).pointer)
        call(f"llvm.masked.store.{type_suffix(doubled)}.p0", VOID, doubled, target, Value(I32(2)), own)


class PagedKV:
    """A `KVPool` made of an array of pages, whose memory is committed when it is first touched."""

    def __init__(self, isa: Instructions, layout: KVLayout, num_blocks: int) -> None:
        if layout.block_size != BLOCK:
            raise ValueError(f"the CPU kernels need blocks of {BLOCK} tokens, not {layout.block_size}")
        self._isa, self._layout = isa, layout
        count, row_size = layout.group_size * layout.kv_heads, self._row_size(layout.page)
        # Blocks a large power of two apart would put all the pages of one head into the same cache sets.
        spacing = count + 1 if count % 16 == 0 else count
        page = layout.page.planes, BLOCK * row_size
        self._memory = zeros(NUMPY_TYPES[layout.kv_dtype], num_blocks + 1, spacing, *page)
        self.pages = self._memory[:, :count].reshape(num_blocks + 1, layout.group_size, layout.kv_heads, *page)
        self.state = PagedState(isa, layout, self.pages) if layout.state else None
        self.group_pages = [self._pages_of(group) for group in range(len(layout.groups))]
        # Compile the copies now, and not in the middle of a hand-off.
        for group in range(layout.state_group + 1 if layout.state else len(layout.groups)):
            self.read(group, np.empty(0, np.int32), range(0), memoryview(bytearray()))
            self.write(group, np.empty(0, np.int32), range(0), memoryview(b""))

    def _row_size(self, kv: KV) -> int:
        padded = round_up(kv.head_dim, self._isa.lanes)
        return padded + scale_bytes(kv.planes) if self._layout.int8 else padded

    def _pages_of(self, group: int) -> np.ndarray:
        """Return the pool as one group sees it, [blocks, layers, kv_heads, planes, page]. Wide heads' are larger."""
        own = self._layout.groups[group].kv
        if own.head_dim == self._layout.page.head_dim:
            return self.pages
        shape = len(self._layout.groups[group].layers), own.kv_heads, own.planes, BLOCK * self._row_size(own)
        blocks = self._memory.reshape(len(self._memory), -1)
        return blocks[:, : math.prod(shape)].reshape(-1, *shape)

    def memory(self) -> np.ndarray:
        """Return all the pool's memory, so that a worker can touch it ahead of use."""
        return self._memory

    def read(self, group: int, slots: Ints, heads: range, out: memoryview) -> bool:
        return self._transfer(group, slots, heads, out, reading=True)

    def write(self, group: int, slots: Ints, heads: range, data: memoryview) -> None:
        self._transfer(group, slots, heads, data, reading=False)

    def copy_block(self, source: int, target: int) -> None:
        self.pages[target] = self.pages[source]

    def discard(self, runs: Sequence[range]) -> None:
        discard_blocks(self._memory[None], runs)

    def _transfer(self, group: int, slots: Ints, heads: range, buffer: memoryview, reading: bool) -> bool:
        if self.state and group == self._layout.state_group:
            return self.state.transfer(slots, heads, buffer, reading)
        layers, own = len(self._layout.groups[group].layers), self._layout.groups[group].kv
        pages, heads = self.group_pages[group], self._layout.own_heads(group, heads)
        flat = np.frombuffer(buffer, self.pages.dtype)
        if len(flat) != layers * own.planes * len(heads) * len(slots) * own.row_size(self._layout.kv_dtype):
            raise ValueError(f"{buffer.nbytes} bytes are not the KV of {len(slots)} tokens in {len(heads)} heads")
        sizes = np.array([layers, heads.start, len(heads), len(slots)], np.int64)
        arrays = {"sizes": sizes, "slots": np.array(slots, np.int32), "pages": pages, "flat": flat}
        return bool(Call(transfer, self._isa, **arrays, dim=own.head_dim, reading=reading)())


def transfer(
    isa: Instructions, _task: Value, sizes: Array, slots: Array, pages: Array, flat: Array, dim: int, reading: bool
) -> None:
    """Copy between the pool and `flat`, [layers, planes, heads, tokens, row]. Return whether what it read is finite."""
    layers, first_head, heads, tokens = (sizes[place].load() for place in range(4))
    int8, planes = pages.dtype == np.int8, pages.shape[3]
    row_size = dim + scale_bytes(planes) if int8 else dim
    infinity = (_as_floats(flat) if int8 else flat).encode(constant(np.inf))
    largest = Variable((infinity & 0).spread(isa.lanes))  # as integers, the magnitudes that are not finite come last
    token_bytes = pages.strides[2] * pages.dtype.itemsize // BLOCK

    def check(bits: Value) -> None:
        magnitudes = (bits << 1 >> 1).shuffle([min(lane, bits.lanes) for lane in range(isa.lanes)])
        largest.set(maximum(largest.get(), magnitudes))

    with loop(0, layers) as layer, loop(0, heads) as head, loop(0, tokens) as token:
        slot = slots[token].load()
        with when(slot >= 0):
            place, offset = pages[slot // BLOCK, layer, first_head + head], slot % BLOCK
            for line in range(0, token_bytes, LINE_BYTES):  # a share of the page that this block gives next
                place.skip_bytes((BLOCK + offset) * token_bytes + line).prefetch()
            page = Page(place)
            first_rows = (((layer * planes + plane) * heads + head) * tokens for plane in range(planes))
            rows = [flat[(first + token) * row_size] for first in first_rows]
            for start, width in spans(dim, isa.lanes):
                if reading:
                    for row, load in zip(rows, (page.load_key, page.load_value), strict=False):
                        bits = load(offset, start, width)
                        row[start].store_bits(bits)
                        if not int8:
                            check(bits)
                else:
                    for row, store in zip(rows, (page.store_key, page.store_value), strict=False):
                        store(offset, start, row[start].load_bits(width))
            for kind in (KEYS, VALUES) if int8 else ():
                plane, index = _scale_place(kind, planes)
                in_page, in_row = page.scale(kind, offset), _as_floats(rows[plane][dim + index * SCALE_BYTES])
                if reading:
                    in_row.store_bits(in_page.load_bits())
                    check(in_page.load_bits())
                else:
                    in_page.store_bits(in_row.load_bits())
    finish((reduce(maximum, largest.get()) < infinity).convert("zext", I64))


def _scale_place(kind: int, planes: int) -> tuple[int, int]:
    """Return which of a token's rows has one of its two scales, and the scale's place among those of that row."""
    return divmod(kind, 2 // planes)


def _as_floats(place: Array) -> Array:
    return replace(place, dtype=np.dtype(np.float32))
