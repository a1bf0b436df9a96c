"""How the caches of a model's layers lie in the blocks of one pool, and in the chunks of a store.

A row of KV holds `head_dim` numbers in the engine's dtype, or else is in the int8 KV format: `head_dim` int8 codes, and
then one float32 scale by which to multiply them. The scale is the row's largest magnitude over `INT8_MAX`, so a row
depends on no other token or head. Keys have a few outlier channels that would make the scale coarse, so a Hadamard
transform spreads those over the channels before a key is quantised. A latent and its rotary key are each transformed
and scaled as a key is, and their row holds the codes of both and then both scales.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Literal, NamedTuple

from llm_engine.cache.spec import CHUNK_TOKENS, FLOAT_BYTES, KV, CacheSpec, KVDType, State
from llm_engine.spec.formats import DType

KVCacheDType = Literal["auto", "int8"]
NULL_BLOCK = 0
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
    """Layers that have the same spec of KV, and share a block table."""

    layers: tuple[int, ...]
    kv: KV
    grain: int = CHUNK_TOKENS  # a whole number of chunks, and of blocks

    @property
    def window(self) -> int | None:
        return self.kv.window

    def first_needed_token(self, computed: int) -> int:
        """Return the first position whose KV is kept for the token that follows the first `computed`.

        Rounding down to the grain means that a worker holds whole chunks, and so can always publish its window.
        """
        return self.kv.first_needed_token(computed) // self.grain * self.grain


@dataclass(frozen=True)
class KVLayout:
    """A layout answers every question about the size of a model's cache, in tokens, blocks and bytes.

    A block is made of pages, and a page is one KV head of one layer. The layers with the smallest heads set its size.
    An encoder has no caches, and then every size is 0.
    """

    caches: tuple[CacheSpec | None, ...]  # for each layer; None for one that keeps nothing
    dtype: DType
    block_size: int = 16
    int8: bool = False  # The KV is held in the int8 format, and not in `dtype`.

    def split(self, degree: int) -> "KVLayout":
        """Return the layout of one rank's pool."""
        return replace(self, caches=tuple(cache and cache.split(degree) for cache in self.caches))

    @cached_property
    def kv(self) -> dict[int, KV]:
        """The spec of each layer that keeps keys and values."""
        return {layer: cache for layer, cache in enumerate(self.caches) if isinstance(cache, KV)}

    @cached_property
    def state(self) -> dict[int, State]:
        """The spec of each recurrent layer."""
        return {layer: cache for layer, cache in enumerate(self.caches) if isinstance(cache, State)}

    @cached_property
    def page(self) -> KV:
        """The KV whose heads take one page each. Ranks and chunks count these heads, and take wider ones whole."""
        return min(self.kv.values(), key=lambda kv: kv.head_dim, default=KV(1, 0))

    @property
    def kv_heads(self) -> int:
        return self.page.kv_heads

    @property
    def kv_dtype(self) -> KVDType:
        """The type of the elements in the pool and in a chunk."""
        return "int8" if self.int8 else self.dtype

    @property
    def page_bytes(self) -> int:
        return self.block_size * self.page.head_bytes(self.kv_dtype)

    @property
    def block_bytes(self) -> int:
        return self.group_size * self.kv_heads * self.page_bytes

    @cached_property
    def token_bytes(self) -> int:
        return sum(kv.token_bytes(self.kv_dtype) for kv in self.kv.values())

    def own_heads(self, group: int, heads: range) -> range:
        """Return which of a group's own KV heads a chunk or a rank with these `heads` holds."""
        ratio = self.kv_heads // self.groups[group].kv.kv_heads
        return range(heads.start // ratio, heads.stop // ratio)

    @cached_property
    def groups(self) -> tuple[LayerGroup, ...]:
        """The groups, full attention first. The last of a spec may have fewer layers than fit in a block."""
        groups = []
        grain = max(CHUNK_TOKENS, self.block_size)
        for kv in sorted(dict.fromkeys(self.kv.values()), key=lambda kv: kv.window or 0):
            layers = tuple(layer for layer, own in self.kv.items() if own == kv)
            size = self.group_size // self._room(kv)
            groups += [LayerGroup(layers[first : first + size], kv, grain) for first in range(0, len(layers), size)]
        return tuple(groups)

    @cached_property
    def group_size(self) -> int:
        """How many layers of the smallest heads one block holds."""
        if not (specs := list(self.kv.values())):
            return 0
        rarest = min(specs.count(kv) * self._room(kv) for kv in specs)
        return math.ceil(max(rarest, *map(self._room, specs)))

    def _room(self, kv: KV) -> Fraction:
        """Return the room that one layer takes in a block, in layers of the smallest heads."""
        return Fraction(kv.kv_heads * kv.head_dim, self.page.kv_heads * self.page.head_dim)

    @cached_property
    def layer_places(self) -> dict[int, tuple[int, int]]:
        """Each layer's group, and its place within that group's blocks."""
        return {layer: (g, place) for g, group in enumerate(self.groups) for place, layer in enumerate(group.layers)}

    @property
    def padded_layers(self) -> int:
        """How many layers' worth of the pool is unused, because the groups are not all full."""
        return len(self.groups) * self.group_size - math.ceil(sum(map(self._room, self.kv.values())))

    @property
    def state_group(self) -> int:
        """Recurrent state is the cache group after those of KV. It has a list of blocks, and no block table."""
        return len(self.groups)

    @cached_property
    def state_pages(self) -> dict[int, range]:
        """The pages that each recurrent layer takes for each KV head. Layers fill the blocks one after another."""
        pages, first = {}, 0
        for layer, state in self.state.items():
            pages[layer] = range(first, first + math.ceil(state.head_floats * FLOAT_BYTES / self.page_bytes))
            first = pages[layer].stop
        return pages

    @cached_property
    def state_blocks(self) -> int:
        return math.ceil(sum(map(len, self.state_pages.values())) / self.group_size) if self.state else 0

    @cached_property
    def state_head_bytes(self) -> int:
        """The size of one KV head's part of the state of all layers."""
        return sum(state.head_floats for state in self.state.values()) * FLOAT_BYTES

    @cached_property
    def hit_tokens(self) -> int:
        """The length of a prefix that is found in a store is a multiple of this."""
        return math.lcm(CHUNK_TOKENS, *(cache.hit_tokens for cache in self.caches if cache))

    def stored_bytes(self, tokens: int) -> int:
        """Return the size of the payloads that a store caches for this many tokens, snapshots included."""
        snapshots = tokens // self.hit_tokens
        return tokens * self.token_bytes + snapshots * self.kv_heads * self.state_head_bytes

    def roi_bytes(self, roi: Roi, heads: int) -> int:
        """Return the size of a chunk's payload that holds `heads` KV heads of the region."""
        if roi.group == self.state_group:
            return heads * self.state_head_bytes
        return heads * (roi.end - roi.start) * self._group_token_bytes[roi.group] // self.kv_heads

    @cached_property
    def _group_token_bytes(self) -> list[int]:
        return [len(group.layers) * group.kv.token_bytes(self.kv_dtype) for group in self.groups]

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
