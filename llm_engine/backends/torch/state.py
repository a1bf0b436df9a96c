"""This module views the pages of a KV pool in torch as recurrent state, which `spec/state.py` lays out."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.cache.layout import KVLayout


class TorchState:
    """`load` and `store` work on one layer of several states, and `read` and `write` on all the layers of one."""

    def __init__(self, layout: KVLayout, pool: Tensor) -> None:
        """`pool` is [layers of a group, 2, blocks, block_size, kv_heads, row_size]."""
        assert layout.state
        self._layout, self.shape = layout, layout.state
        self._pages = pool.view(torch.float32).permute(2, 0, 4, 1, 3, 5)  # [blocks, layers, heads, then a page]

    def load(self, blocks: Tensor, layer: int, heads: slice = slice(None)) -> Tensor:
        """Return a copy of the states, [sequences, heads, floats of a layer]."""
        pages = self._pages[:, :, heads][self._places(blocks, layer)]
        return pages.transpose(1, 2).flatten(2)[..., : self.shape.layer_floats]

    def store(self, blocks: Tensor, layer: int, states: Tensor, heads: slice = slice(None)) -> None:
        count = self._layout.state_pages
        padded = functional.pad(states, (0, count * self._layout.page_floats - self.shape.layer_floats))
        pages = padded.unflatten(2, (count, *self._pages.shape[3:])).transpose(1, 2)
        self._pages[:, :, heads][self._places(blocks, layer)] = pages

    def read(self, blocks: Tensor, heads: range, out: memoryview) -> bool:
        """Copy a state into the payload of a chunk, and say whether every value is finite."""
        own = slice(heads.start, heads.stop)
        state = torch.stack([self.load(blocks[None], layer, own)[0] for layer in range(self.shape.layers)], 1)
        np.frombuffer(out, np.float32)[:] = state.cpu().numpy().ravel()
        return bool(state.isfinite().all())

    def write(self, blocks: Tensor, heads: range, data: memoryview) -> None:
        state = torch.tensor(np.frombuffer(data, np.float32), device=blocks.device)
        for layer, own in enumerate(state.view(len(heads), self.shape.layers, -1).unbind(1)):
            self.store(blocks[None], layer, own[None], slice(heads.start, heads.stop))

    def _places(self, blocks: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """Return the block of each of the layer's pages, [sequences, pages], and its place in that block, [pages]."""
        count, per_block = self._layout.state_pages, self._layout.group_size
        pages = torch.arange(layer * count, (layer + 1) * count, device=blocks.device)
        return blocks[:, pages // per_block], pages % per_block
