"""A KV pool in a torch tensor on any device, with copies to and from chunks in host memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.cpu.memory import discard_blocks, zeros
from llm_engine.backends.torch import int8_kv as int8
from llm_engine.backends.torch.staging import open_staging
from llm_engine.backends.torch.state import StatePages
from llm_engine.cache.spec import Latent
from llm_engine.config import EngineConfig
from llm_engine.spec.batch import ChunkSlots, Ints, StagedChunks


class TorchPool:
    """A `KVPool` that serves the `reference` and `flash` backends."""

    def __init__(self, config: EngineConfig) -> None:
        self._layout = layout = config.layout
        self.device = torch.device(config.device)
        on_gpu = self.device.type == "cuda"
        layers, blocks = (layout.group_size, layout.page.planes), (config.num_blocks + 1, layout.block_size)
        # With heads of two sizes, all the KV of a token lies together, so that each group can divide it in its own way.
        wide = any(kv.head_dim != layout.page.head_dim for kv in layout.kv.values())
        outer = (*blocks, *layers) if wide else (*layers, *blocks)
        dtype = getattr(torch, layout.kv_dtype)
        shape = (*outer, layout.kv_heads, layout.page.row_size(layout.kv_dtype))
        if on_gpu:  # flash-attn loads whole tiles, so it must not find a NaN.
            memory = torch.zeros(shape, dtype=dtype, device=self.device)
        else:
            pages = zeros(np.uint8, math.prod(shape) * dtype.itemsize, huge_pages=False)
            self._planes = pages.reshape(1 if wide else math.prod(layers), blocks[0], -1)
            memory = torch.from_numpy(pages).view(dtype).view(shape)
        self._blocks = memory.movedim((0, 1), (2, 3)) if wide else memory
        self._slots = self._blocks.flatten(2, 3)  # [layers of a group, planes, slots, kv_heads, row_size]
        self._group_slots = [self._slots_of(group) for group in range(len(layout.groups))]
        self.state = StatePages(layout, self._blocks) if layout.state else None
        self._stream = torch.cuda.Stream() if on_gpu else None
        if on_gpu:
            torch.cuda.synchronize()  # or the zeros could land on top of the first transfer
        self._stager = open_staging(layout, self._slots, self) if on_gpu and not wide else None

    def layer_blocks(self, place: int) -> Tensor:
        """Return [2 (K, V), blocks, block_size, kv_heads, row_size] for the layer at `place` in its group."""
        return self._blocks[place]

    def store(self, place: int, slots: Tensor, k: Tensor, v: Tensor, group: int = 0) -> None:
        """Write one layer's keys and values, each [tokens, kv_heads, head_dim], into their slots.

        A latent is written once, since its value is a part of its key.
        """
        own = self._layout.groups[group].kv
        if isinstance(own, Latent):
            planes = [int8.quantize_latents(k, own) if self._layout.int8 else k]
        else:
            planes = list(int8.quantize(k, v)) if self._layout.int8 else [k, v]
        for plane, rows in enumerate(planes):
            self._group_slots[group][place, plane, slots] = rows

    def gather(self, place: int, slots: Tensor, group: int = 0) -> tuple[Tensor, Tensor]:
        """Return one layer's keys and values in these slots, each float32 [tokens, kv_heads, channels]."""
        own, rows = self._layout.groups[group].kv, self._group_slots[group][place].index_select(1, slots)
        if isinstance(own, Latent):
            keys = int8.dequantize_latents(rows[0], own) if self._layout.int8 else rows[0].float()
            return keys, keys[..., : own.rank]
        keys, values = int8.dequantize(rows) if self._layout.int8 else rows.float()
        return keys, values

    def read(self, group: int, slots: Ints, heads: range, out: memoryview) -> bool:
        if self.state and group == self._layout.state_group:
            with self._transfer():
                return self.state.read(self._to_device(slots), heads, out)
        region = self._region(group, heads)
        staged = self._staging(region, len(slots))
        with self._transfer():
            values = region[:, :, :, self._to_device(slots)]
            staged.copy_(values, non_blocking=True)
            finite = bool((int8.scales_of(values, values.shape[1]) if self._layout.int8 else values).isfinite().all())
        np.frombuffer(out, np.uint8)[:] = _bytes_of(staged)
        return finite

    def write(self, group: int, slots: Ints, heads: range, data: memoryview) -> None:
        if self.state and group == self._layout.state_group:
            with self._transfer():
                self.state.write(self._to_device(slots), heads, data)
            return
        region = self._region(group, heads)
        staged = self._staging(region, len(slots))
        _bytes_of(staged)[:] = np.frombuffer(data, np.uint8)
        kept = np.flatnonzero(slots >= 0)
        with self._transfer():
            values = staged.to(self.device, non_blocking=True)
            region[:, :, :, self._to_device(slots[kept])] = values[:, :, :, self._to_device(kept)]

    @property
    def staging_buffers(self) -> int:
        return self._stager.buffer_count if self._stager else 0

    def stage(self, chunks: Sequence[ChunkSlots]) -> StagedChunks | None:
        has_state = any(chunk.group == self._layout.state_group for chunk in chunks)
        return self._stager.stage(chunks) if self._stager and not has_state else None

    def copy_block(self, source: int, target: int) -> None:
        with self._transfer():
            self._blocks[:, :, target] = self._blocks[:, :, source]

    def discard(self, runs: Sequence[range]) -> None:
        if self.device.type == "cpu":  # A pool on a GPU keeps its size.
            discard_blocks(self._planes, runs)

    def _slots_of(self, group: int) -> Tensor:
        """Return the pool as one group sees it, which differs from `_slots` only if its heads are wide."""
        own = self._layout.groups[group].kv
        if own.head_dim == self._layout.page.head_dim:
            return self._slots
        shape = len(self._layout.groups[group].layers), own.planes, own.kv_heads, own.row_size(self._layout.kv_dtype)
        return self._slots.movedim(2, 0).flatten(1)[:, : math.prod(shape)].unflatten(1, shape).movedim(0, 2)

    def _region(self, group: int, heads: range) -> Tensor:
        """Return a view of the pool in the order of a chunk: [layers, planes, heads, slots, row_size]."""
        layers, heads = len(self._layout.groups[group].layers), self._layout.own_heads(group, heads)
        return self._group_slots[group][:layers, :, :, heads.start : heads.stop].transpose(2, 3)

    def _staging(self, region: Tensor, tokens: int) -> Tensor:
        # Pinned, so that the GPU copies by itself. Torch keeps freed pinned memory for the next call.
        shape = (*region.shape[:3], tokens, region.shape[4])
        return torch.empty(shape, dtype=region.dtype, pin_memory=self._stream is not None)

    @contextmanager
    def _transfer(self) -> Iterator[None]:
        """On a GPU, work beside the running step rather than behind it. The work is complete on leaving."""
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()

    def _to_device(self, indexes: np.ndarray) -> Tensor:
        return torch.from_numpy(indexes.astype(np.int64)).to(self.device)


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.view(torch.uint8).numpy().reshape(-1)
