"""A layout gives the shape of a model's KV: its layer groups, its blocks in the pool and its chunks in the store.

A row is one token's key, or its value, in one head. It holds `head_dim` numbers in the engine's dtype, or else is in
the int8 KV format: `head_dim` int8 codes, and then one float32 scale by which to multiply them. The scale is the
row's largest magnitude over `INT8_MAX`, so a row depends on no other token or head. Keys have a few outlier channels
that would make the scale coarse, so a Hadamard transform spreads those over the channels before a key is quantised.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from math import ceil
from typing import Literal, NamedTuple

from llm_engine.cache.spec import FLOAT_BYTES, StateShape

DType = Literal["float32", "bfloat16", "float16"]
DTYPE_BYTES: dict[DType, int] = {"float32": 4, "bfloat16": 2, "float16": 2}
CHUNK_TOKENS = 64
NULL_BLOCK = 0

KVCacheDType = Literal["auto", "int8"]
SCALE_BYTES = 4
INT8_MAX = 127
INT8_LEAST_PEAK = 2.0**-64  # A row's largest magnitude counts as at least this, so that no scale is zero.


def hadamard_size(head_dim: int) -> int:
    """Return how many neighbouring channels of an int8 key are transformed together, which is a power of two."""
    return min(head_dim & -head_dim, 128)


class Roi(NamedTuple):
    """A region of interest (ROI) is the KV of one layer group for the tokens from `start` up to `end`.

    Recurrent state needs no history, so its region starts where it ends: at the position after which it was saved.
    """

    group: int
    start: int
    end: int

    @property
    def on_grid(self) -> bool:
        """Tell whether it ends with a whole chunk, so that other sequences with its prefix could use it."""
        return self.end % CHUNK_TOKENS == 0


@dataclass(frozen=True)
class LayerGroup:
    """A group is some layers of one attention type, full or sliding-window, that share a block table."""

    layers: tuple[int, ...]
    window: int | None  # None for full attention
    grain: int = CHUNK_TOKENS  # a whole number of chunks, and of blocks

    def first_needed_token(self, computed: int) -> int:
        """Return the first position whose KV is kept for the token that follows the first `computed`.

        That token sees itself and the window - 1 before it. Rounding down to the grain means
        that a worker holds whole chunks, and so can always publish its window.
        """
        if self.window is None:
            return 0
        return max(0, computed - self.window + 1) // self.grain * self.grain


@dataclass(frozen=True)
class WideHeads:
    """In some models the full attention layers have larger KV heads than the window layers, and perhaps fewer.

    Ranks and chunks count the heads of the window layers all the same, and take wide heads whole.
    """

    head_dim: int
    spans: int = 1  # A wide head goes with this many KV heads of a window layer.


@dataclass(frozen=True)
class KVLayout:
    """A layout answers every question about the size of a model's KV, in tokens, blocks and bytes."""

    layer_windows: tuple[int | None, ...]  # for each layer: its sliding window, or None for full attention
    kv_heads: int
    head_dim: int
    dtype: DType
    block_size: int = 16
    int8: bool = False  # The KV is held in the int8 format, and not in `dtype`.
    state: StateShape | None = None  # of the recurrent layers, which `layer_windows` leaves out
    wide: WideHeads | None = None  # If it is set, `kv_heads` and `head_dim` describe the window layers only.

    def for_layer(self, layer: int) -> "KVLayout":
        """Return a layout that has this layer's own KV heads, by which to size its rows."""
        if self.wide is None or self.layer_windows[layer] is not None:
            return self
        return replace(self, kv_heads=self.kv_heads // self.wide.spans, head_dim=self.wide.head_dim, wide=None)

    def for_group(self, group: int) -> "KVLayout":
        return self.for_layer(self.groups[group].layers[0])

    def own_heads(self, group: int, heads: range) -> range:
        """Return which of a group's own KV heads a chunk or a rank with these `heads` holds."""
        spans = self.kv_heads // self.for_group(group).kv_heads
        return range(heads.start // spans, heads.stop // spans)

    @cached_property
    def groups(self) -> tuple[LayerGroup, ...]:
        """Return the groups, full attention first. The last of a type may have fewer layers than fit in a block."""
        groups, grain = [], max(CHUNK_TOKENS, self.block_size)
        for window in sorted(set(self.layer_windows), key=lambda window: window or 0):
            layers = tuple(layer for layer, own in enumerate(self.layer_windows) if own == window)
            size = self.group_size // self._room(window)
            groups += [LayerGroup(layers[first : first + size], window, grain) for first in range(0, len(layers), size)]
        return tuple(groups)

    @cached_property
    def group_size(self) -> int:
        """Return how many layers one block of the pool holds, if their heads are not wide."""
        windows = set(self.layer_windows)
        rarest = min(self.layer_windows.count(window) * self._room(window) for window in windows)
        return ceil(max(rarest, *map(self._room, windows)))

    def _room(self, window: int | None) -> Fraction:
        """Return the room that one layer of this type takes in a block, in layers whose heads are not wide."""
        if self.wide is None or window is not None:
            return Fraction(1)
        return Fraction(self.wide.head_dim, self.head_dim * self.wide.spans)

    @cached_property
    def layer_places(self) -> dict[int, tuple[int, int]]:
        """Map each layer to its group, and to its place within that group's blocks."""
        return {layer: (g, place) for g, group in enumerate(self.groups) for place, layer in enumerate(group.layers)}

    @property
    def padded_layers(self) -> int:
        """Return how many layers' worth of the pool is unused, because the groups are not all full."""
        return len(self.groups) * self.group_size - ceil(sum(map(self._room, self.layer_windows)))

    @property
    def kv_dtype(self) -> DType | Literal["int8"]:
        """This is the type of the elements in the pool and in a chunk."""
        return "int8" if self.int8 else self.dtype

    @property
    def row_size(self) -> int:
        """A row has this many elements of `kv_dtype`, counting the bytes of an int8 row's scale."""
        return self.head_dim + SCALE_BYTES * self.int8

    @property
    def head_bytes(self) -> int:
        """Return the size of one token's key and value, in one head of one layer."""
        return 2 * self.row_size * (1 if self.int8 else DTYPE_BYTES[self.dtype])

    @cached_property
    def token_bytes(self) -> int:
        return sum(each.kv_heads * each.head_bytes for each in map(self.for_layer, range(len(self.layer_windows))))

    @property
    def block_bytes(self) -> int:
        return self.group_size * self.kv_heads * self.block_size * self.head_bytes

    @property
    def state_group(self) -> int:
        """Recurrent state is the cache group after those of attention. It has a list of blocks, and no block table."""
        return len(self.groups)

    @cached_property
    def page_floats(self) -> int:
        """A page is one KV head of one layer in a block, and holds this many numbers of recurrent state."""
        return self.block_size * self.head_bytes // FLOAT_BYTES

    @cached_property
    def state_pages(self) -> int:
        """One layer's state takes this many pages of each KV head. Layers fill the blocks one after another."""
        return -(-self.state.layer_floats // self.page_floats) if self.state else 0

    @cached_property
    def state_blocks(self) -> int:
        return -(-self.state.layers * self.state_pages // self.group_size) if self.state else 0

    @property
    def hit_tokens(self) -> int:
        """The length of a prefix that is found in a store is a multiple of this."""
        return self.state.snapshot_tokens if self.state else CHUNK_TOKENS

    def stored_bytes(self, tokens: int) -> int:
        """Return the size of the payloads that a store caches for this many tokens, snapshots included."""
        snapshot_bytes = self.kv_heads * self.state.head_bytes if self.state else 0
        return tokens * self.token_bytes + tokens // self.hit_tokens * snapshot_bytes

    def roi_bytes(self, roi: Roi, heads: int) -> int:
        """Return the size of a chunk's payload that holds `heads` KV heads of the region."""
        if self.state and roi.group == self.state_group:
            return heads * self.state.head_bytes
        return heads * (roi.end - roi.start) * self._group_token_bytes[roi.group] // self.kv_heads

    @cached_property
    def _group_token_bytes(self) -> list[int]:
        layouts = map(self.for_group, range(len(self.groups)))
        return [len(g.layers) * own.kv_heads * own.head_bytes for g, own in zip(self.groups, layouts, strict=True)]

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def needed_blocks(self, group: int, computed: int) -> range:
        """Return the places in a block table that a sequence needs to go on from `computed` tokens."""
        return range(self.groups[group].first_needed_token(computed) // self.block_size, self.blocks_for(computed))

    def needed_rois(self, computed: int) -> list[Roi]:
        """List the chunks from which a sequence can go on after `computed` tokens, earliest first."""
        rois = [
            Roi(g, start, min(start + CHUNK_TOKENS, computed))
            for g, group in enumerate(self.groups)
            for start in range(group.first_needed_token(computed), computed, CHUNK_TOKENS)
        ]
        if self.state and computed:
            rois.append(Roi(self.state_group, computed, computed))
        return sorted(rois, key=lambda roi: roi.start)

    def whole_rois(self, start: int, end: int) -> list[Roi]:
        """List every group's whole chunks, and the snapshots, that end after `start` and by `end`, earliest first."""
        starts = range(start // CHUNK_TOKENS * CHUNK_TOKENS, end - CHUNK_TOKENS + 1, CHUNK_TOKENS)
        rois = [Roi(g, first, first + CHUNK_TOKENS) for first in starts for g in range(len(self.groups))]
        if self.state:
            grid = self.hit_tokens
            rois += [Roi(self.state_group, at, at) for at in range(start // grid * grid + grid, end + 1, grid)]
            rois.sort(key=lambda roi: roi.end)
        return rois

    def peak_blocks(self, tokens: int) -> int:
        """Return the most blocks that a sequence of up to `tokens` tokens holds while it computes one token."""
        whole = self.blocks_for(tokens)
        return self.state_blocks + sum(
            whole if group.window is None else min(whole, self.blocks_for(group.window + group.grain - 1))
            for group in self.groups
        )

    def step_blocks(self, tokens: int, token_budget: int) -> int:
        """Return what a long step holds beyond `peak_blocks`. A pool needs this only once.

        That is more of each window, and the snapshot from which a state is copied.
        """
        spare = len(self.groups) * self.blocks_for(tokens) + self.state_blocks - self.peak_blocks(tokens)
        windows = sum(group.window is not None for group in self.groups)
        return min(spare, windows * self.blocks_for(token_budget)) + self.state_blocks

    def max_tokens(self, num_blocks: int, token_budget: int, at_most: int) -> int:
        """Return the length of the longest sequence that a pool of `num_blocks` usable blocks can serve."""
        return bisect_right(
            range(1, at_most + 1), num_blocks, key=lambda n: self.peak_blocks(n) + self.step_blocks(n, token_budget)
        )
