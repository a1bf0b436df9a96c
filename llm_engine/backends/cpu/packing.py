"""A checkpoint's weights are packed once, into a file of the disk cache that every worker of the host maps.

The file holds the arrays, each on a cache line; then their index, as JSON; then the index's offset, in 8 bytes.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES, NUMPY_TYPES, pair_of
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import HUGE_PAGE_BYTES, pad
from llm_engine.backends.cpu.numa import interleaving
from llm_engine.backends.cpu.products.blocks import pack_panels
from llm_engine.checkpoint.quantization.quantized import QuantizedMatrix, cut_format
from llm_engine.checkpoint.reader import Weights
from llm_engine.checkpoint.weights import open_weights
from llm_engine.config import EngineConfig
from llm_engine.disk_cache import cached_bytes, write_label
from llm_engine.layers.parts import Linear, Norm
from llm_engine.spec.formats import DType, WeightFormat

if TYPE_CHECKING:
    from torch import Tensor

PACKING_VERSION = 2
_BAND_PANELS = 512


def packed_weights(isa: Instructions, config: EngineConfig) -> dict[str, np.ndarray]:
    """Return read-only arrays by the names of the decoder's weights. Only the call that packs them needs torch."""
    name = packed_name(isa, config)
    arrays = cached_arrays(name, lambda: _pack(isa, config))
    write_label(name, f"{config.model} in {config.quantization if config.weight_formats else config.weight_dtype}")
    return arrays


def packed_name(isa: Instructions, config: EngineConfig) -> str:
    """Return the name of the packed weights in the disk cache."""
    decoder = config.graph
    shaping = (decoder.weight_prefix, decoder.norm_offset, list(decoder.weights()), config.weight_formats)
    identity = (PACKING_VERSION, config.weights_id, config.weight_dtype, config.quantizer_version, isa.panel, shaping)
    return f"weights/{sha256(repr(identity).encode()).hexdigest()[:32]}"


def cached_arrays(name: str, make: Callable[[], Iterator[tuple[str, np.ndarray]]]) -> dict[str, np.ndarray]:
    """Map the read-only arrays in the disk cache's file `name`, which `make` fills if it is missing or damaged."""
    with interleaving():
        content = cached_bytes(name, lambda: _serialise(make()))
    index = json.loads(bytes(content[int.from_bytes(content[-8:], "little") : -8]))
    return {name: np.ndarray(shape, dtype, content, offset) for name, (shape, dtype, offset) in index.items()}


def fused_runs(linear: Linear, formats: Mapping[str, WeightFormat]) -> list[tuple[Linear, WeightFormat | None]]:
    """Split a linear layer into runs of parts that can share panels, since they have one format."""
    runs: list[tuple[Linear, WeightFormat | None]] = []
    for part in linear.parts:
        stored = formats.get(part.name)
        own = stored and cut_format(stored, part.inputs, part.inputs.stop)
        if runs and runs[-1][1] == own and not (own and own.permuted and runs[-1][0].name != part.name):
            runs[-1] = Linear((*runs[-1][0].parts, part)), own
        else:
            runs.append((Linear((part,)), own))
    return runs if len(runs) > 1 else [(linear, runs[0][1])]


def _serialise(arrays: Iterator[tuple[str, np.ndarray]]) -> Iterator[bytes]:
    index: dict[str, tuple[list[int], str, int]] = {}
    pending, written = bytearray(), 0
    for name, array in arrays:
        if name in index:  # It goes on with more panels.
            index[name][0][0] += len(array)
        else:
            pending += bytes(-len(pending) % LINE_BYTES)
            index[name] = (list(array.shape), array.dtype.str, written + len(pending))
        pending += array.data
        # Written in whole huge pages, the file can stay in the page cache, and be mapped, as such.
        whole = len(pending) - len(pending) % HUGE_PAGE_BYTES
        yield bytes(memoryview(pending)[:whole])
        del pending[:whole]
        written += whole
    yield bytes(pending) + json.dumps(index).encode() + (written + len(pending)).to_bytes(8, "little")


def _pack(isa: Instructions, config: EngineConfig) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays come in the order of their use, so that prefetching past the end of one begins on the next."""
    weights, decoder = open_weights(config), config.graph
    tables = [table for prelude in decoder.preludes for table in prelude.tables]
    for each in decoder.weights():
        if isinstance(each, Norm):
            yield each.name, weights.norm(each).numpy() + decoder.offset_of(each)
        elif each in tables:
            # Such a table can be half of its model, and packing holds several copies, so it is packed in bands.
            [table] = each.parts
            rows = _BAND_PANELS * isa.panel
            for start in table.outputs[::rows]:
                band = Linear((replace(table, outputs=table.outputs[start : start + rows]),))
                yield from pack_linear(isa, band, weights, config.weight_dtype)
        else:
            for run, _ in fused_runs(each, config.weight_formats):
                yield from pack_linear(isa, run, weights, config.weight_dtype)


def pack_linear(isa: Instructions, linear: Linear, weights: Weights, dtype: DType) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the arrays of a linear layer whose parts have one format. `dtype` is for those that are not quantised."""
    biases = [weights.bias(part) for part in linear.parts]
    if any(bias is not None for bias in biases):
        columns = [
            np.zeros((len(part.outputs), 1), np.float32) if bias is None else bias.numpy()[:, None]
            for part, bias in zip(linear.parts, biases, strict=True)
        ]
        yield f"{linear.name}.bias", in_panels(isa, linear, columns).reshape(-1)
    parts = [weights.matrix(part) for part in linear.parts]
    if quantized := [part for part in parts if isinstance(part, QuantizedMatrix)]:
        if quantized[0].order is not None:
            yield f"{linear.name}.order", np.ascontiguousarray(quantized[0].order, np.int32)
        yield linear.name, pack_panels(quantized, partial(in_panels, isa, linear))
        return
    pair = pair_of(NUMPY_TYPES[dtype])
    panels = pad(in_panels(isa, linear, [_bits(part, dtype) for part in parts]), 2, pair)
    pairs = panels.view(f"u{pair * panels.itemsize}").transpose(0, 2, 1)  # moved as one word, for speed
    yield linear.name, np.ascontiguousarray(pairs).view(panels.dtype).reshape(len(panels), -1, isa.panel, pair)


def in_panels(isa: Instructions, linear: Linear, parts: list[np.ndarray]) -> np.ndarray:
    """Return [panels, outputs of a panel, depth]. Gate and up take half of each panel; other parts follow in turn."""
    panel, depth = isa.panel, parts[0].shape[1]
    if linear.gated:
        return np.concatenate([pad(part, 0, panel // 2).reshape(-1, panel // 2, depth) for part in parts], axis=1)
    return pad(np.concatenate(parts) if len(parts) > 1 else parts[0], 0, panel).reshape(-1, panel, depth)


def _bits(tensor: "Tensor", dtype: DType) -> np.ndarray:
    import torch

    return tensor.to(getattr(torch, dtype)).view(torch.uint8).numpy().view(NUMPY_TYPES[dtype])
