"""An adapter is packed for the kernels once, into a file of the disk cache that every worker of the host maps."""

from collections.abc import Iterator, Sequence
from hashlib import sha256

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import NUMPY_TYPES, pair_of
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import pad
from llm_engine.backends.cpu.packing import cached_arrays, fused_runs, in_panels
from llm_engine.backends.cpu.products.lora import DOWN, DOWN_VECTORS, ENTRY_WORDS, RANK_STEP, STARTS, UP, UP_DEPTH
from llm_engine.checkpoint.lora.content import Updates, adaptable_linears, open_adapter
from llm_engine.config import EngineConfig
from llm_engine.layers.parts import Linear
from llm_engine.spec.formats import DType

PACKING_VERSION = 1


def adaptable_runs(config: EngineConfig) -> list[Linear]:
    """List the products that an adapter may change. Each is one kernel of the base model."""
    linears = adaptable_linears(config.graph)
    return [run for linear in linears for run, _ in fused_runs(linear, config.weight_formats)]


class PackedAdapter:
    """Maps one adapter's arrays. `entries`, [runs, ENTRY_WORDS], is valid for as long as it lives."""

    def __init__(self, isa: Instructions, runs: Sequence[Linear], dtype: DType, adapter_id: str) -> None:
        identity = (PACKING_VERSION, dtype, isa.lanes, isa.panel, runs)
        name = f"adapters/{adapter_id}-packed-{sha256(repr(identity).encode()).hexdigest()[:32]}"
        self._arrays = cached_arrays(name, lambda: _pack(isa, runs, dtype, open_adapter(adapter_id)))
        self.entries = np.zeros((len(runs), ENTRY_WORDS), np.int64)
        for index, entry in enumerate(self.entries):
            if f"{index}.down" in self._arrays:
                down, up, starts = (self._arrays[f"{index}.{name}"] for name in ("down", "up", "starts"))
                entry[[DOWN, UP, STARTS]] = down.ctypes.data, up.ctypes.data, starts.ctypes.data
                entry[[DOWN_VECTORS, UP_DEPTH]] = len(down), up.shape[1] * up.shape[3]


def _pack(
    isa: Instructions, runs: Sequence[Linear], dtype: DType, updates: Updates
) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays come in the order of their use, so that prefetching past the end of one begins on the next."""
    for index, run in enumerate(runs):
        if any(part.name in updates for part in run.parts):
            down, up = _side_by_side(isa, run, updates)
            starts, up = _windows(up.reshape(-1, isa.lanes, len(down)))
            yield f"{index}.down", _by_depth(down.reshape(-1, isa.lanes, run.inputs), dtype)
            yield f"{index}.starts", starts
            yield f"{index}.up", _by_depth(up.reshape(-1, isa.panel, up.shape[2]), dtype)


def _side_by_side(isa: Instructions, run: Linear, updates: Updates) -> tuple[np.ndarray, np.ndarray]:
    """Join the parts' factors into one pair: [ranks, inputs], and [panels, panel, ranks] with a block for each part."""
    factors = {part: updates[part.name].cut(part) for part in run.parts if part.name in updates}
    down = pad(np.concatenate([pad(down, 0, RANK_STEP) for down, _ in factors.values()]), 0, isa.lanes)
    ups, start = [np.zeros((len(part.outputs), len(down)), np.float32) for part in run.parts], 0
    for part, block in zip(run.parts, ups, strict=True):
        if part in factors:
            up = pad(factors[part][1], 1, RANK_STEP)
            block[:, start : start + up.shape[1]] = up
            start += up.shape[1]
    return down, in_panels(isa, run, ups)


def _windows(up: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut [vectors, lanes, ranks] to one depth, which covers each vector's nonzero ranks. Return the starts too."""
    used = np.abs(up).reshape(len(up), up.shape[1], -1, RANK_STEP).max(axis=(1, 3)) > 0  # [vectors, steps]
    steps, first = used.shape[1], used.argmax(axis=1)
    depth = np.where(used.any(axis=1), steps - used[:, ::-1].argmax(axis=1) - first, 1).max()
    # A window must end within the ranks that `shrink` writes, or it would meet another token's stale values.
    starts = np.minimum(first, steps - depth) * RANK_STEP
    return starts.astype(np.int32), np.take_along_axis(up, starts[:, None, None] + np.arange(depth * RANK_STEP), axis=2)


def _by_depth(blocks: np.ndarray, dtype: DType) -> np.ndarray:
    """Turn float32 [blocks, outputs, depth] into [blocks, depth / pair, outputs, pair] of `dtype`."""
    if dtype == "bfloat16":
        bits = np.ascontiguousarray(blocks).view(np.uint32)
        blocks = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # This rounds to nearest even.
    pair = pair_of(NUMPY_TYPES[dtype])
    padded = pad(blocks.astype(NUMPY_TYPES[dtype]), 2, pair)
    return np.ascontiguousarray(padded.reshape(*padded.shape[:2], -1, pair).transpose(0, 2, 1, 3))
