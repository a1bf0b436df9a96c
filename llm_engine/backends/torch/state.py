"""The pages of a KV pool in torch, viewed as recurrent state."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.cache.layout import KVLayout

StateTensors = dict[str, Tensor]
"""One layer's states, by the names in its cache spec. Each is [sequences, KV heads, then its shape there]."""


class TorchState:
    """`load` and `store` work on one layer of several states, and `read` and `write` on all the layers of one."""

    def __init__(self, layout: KVLayout, pool: Tensor) -> None:
        """`pool` is [layers of a group, 2, blocks, block_size, kv_heads, row_size]."""
        self._layout = layout
        self._pages = pool.view(torch.float32).permute(2, 0, 4, 1, 3, 5)  # [blocks, layers, heads, then a page]

    def load(self, blocks: Tensor, layer: int, resumes: Tensor) -> StateTensors:
        """Return a copy of the states, with zeros for each sequence that does not resume."""
        tensors = self._layout.state[layer].tensors
        floats = torch.where(resumes[:, None, None], self._load_floats(blocks, layer, slice(None)), 0.0)
        parts = floats.split([tensor.size for tensor in tensors], dim=2)
        return {tensor.name: part.unflatten(2, tensor.shape) for tensor, part in zip(tensors, parts, strict=True)}

    def store(self, blocks: Tensor, layer: int, state: StateTensors) -> None:
        spec = self._layout.state[layer]
        parts = [state[tensor.name].reshape(len(blocks), spec.kv_heads, -1) for tensor in spec.tensors]
        self._store_floats(blocks, layer, slice(None), torch.cat(parts, dim=2))

    def read(self, blocks: Tensor, heads: range, out: memoryview) -> bool:
        """Copy a state into the payload of a chunk, and say whether every value is finite."""
        own = slice(heads.start, heads.stop)
        floats = torch.cat([self._load_floats(blocks[None], layer, own) for layer in self._layout.state], dim=2)
        np.frombuffer(out, np.float32)[:] = floats.cpu().numpy().ravel()
        return bool(floats.isfinite().all())

    def write(self, blocks: Tensor, heads: range, data: memoryview) -> None:
        floats = torch.tensor(np.frombuffer(data, np.float32), device=blocks.device).view(1, len(heads), -1)
        parts = floats.split([spec.head_floats for spec in self._layout.state.values()], dim=2)
        for layer, part in zip(self._layout.state, parts, strict=True):
            self._store_floats(blocks[None], layer, slice(heads.start, heads.stop), part)

    def _load_floats(self, blocks: Tensor, layer: int, heads: slice) -> Tensor:
        """Return [sequences, heads, the layer's floats]."""
        pages = self._pages[:, :, heads][self._places(blocks, layer)]
        return pages.transpose(1, 2).flatten(2)[..., : self._layout.state[layer].head_floats]

    def _store_floats(self, blocks: Tensor, layer: int, heads: slice, floats: Tensor) -> None:
        shape = torch.Size((len(self._layout.state_pages[layer]), *self._pages.shape[3:]))
        padded = functional.pad(floats, (0, shape.numel() - floats.shape[2]))
        self._pages[:, :, heads][self._places(blocks, layer)] = padded.unflatten(2, shape).transpose(1, 2)

    def _places(self, blocks: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """Return the block of each of the layer's pages, [sequences, pages], and its place in that block, [pages]."""
        own, per_block = self._layout.state_pages[layer], self._layout.group_size
        pages = torch.arange(own.start, own.stop, device=blocks.device)
        return blocks[:, pages // per_block], pages % per_block
