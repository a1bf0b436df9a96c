"""A checkpoint's weights, packed once into a file that every worker of the host maps.

The file is the arrays, each on a cache line; then their index, as JSON; then the index's offset, in 8 bytes.
"""

import json
import mmap
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

import numpy as np

from llm_engine.checkpoint.weights import Weights
from llm_engine.kernels.codegen.arrays import LINE_BYTES, NUMPY_TYPES, pair_of
from llm_engine.kernels.disk import cached_file
from llm_engine.kernels.host import Instructions
from llm_engine.kernels.memory import HUGE_PAGE_BYTES, prefer_huge_pages, round_up
from llm_engine.spec.config import DecoderSpec, EngineConfig
from llm_engine.spec.layout import DType

FORMAT_VERSION = 1
_PRODUCTS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "o": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


def packed_weights(isa: Instructions, config: EngineConfig, spec: DecoderSpec) -> dict[str, np.ndarray]:
    """Read-only arrays by name. Only a first call, which packs them, needs torch."""
    layers = len(config.layout.layer_windows)
    shaping = (spec.weight_prefix, spec.norm_offset, spec.qk_norm, spec.sandwich_norms, spec.tied_embeddings, layers)
    identity = (config.weights_id, config.weight_dtype, isa.panel, pair_of(NUMPY_TYPES[config.weight_dtype]), shaping)
    shard = f"-{config.shard.rank}of{config.shard.degree}" if config.shard.degree > 1 else ""
    name = f"weights/{sha256(repr(identity).encode()).hexdigest()[:32]}{shard}.v{FORMAT_VERSION}"
    return _map(cached_file(name, lambda file: _write(file, _Packer(isa, config, spec).arrays())))


def _write(file: BinaryIO, arrays: Iterator[tuple[str, np.ndarray]]) -> None:
    index, pending = {}, bytearray()
    for name, array in arrays:
        index[name] = (array.shape, array.dtype.str, file.tell() + len(pending))
        pending += array.data
        pending += bytes(-len(pending) % LINE_BYTES)
        # Written in whole huge pages, the file can stay in the page cache, and be mapped, as such.
        whole = len(pending) - len(pending) % HUGE_PAGE_BYTES
        file.write(memoryview(pending)[:whole])
        del pending[:whole]
    file.write(pending + json.dumps(index).encode() + (file.tell() + len(pending)).to_bytes(8, "little"))


def _map(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    prefer_huge_pages(mapping)
    np.frombuffer(mapping, np.uint8)[:: mmap.PAGESIZE].max()  # takes the page faults now, not in the first request
    index = json.loads(mapping[int.from_bytes(mapping[-8:], "little") : -8])
    return {name: np.ndarray(shape, dtype, mapping, offset) for name, (shape, dtype, offset) in index.items()}


class _Packer:
    def __init__(self, isa: Instructions, config: EngineConfig, spec: DecoderSpec) -> None:
        self._isa, self._config, self._spec = isa, config, spec
        self._weights = Weights(Path(config.folder), spec.weight_prefix, config)

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """In the order of their use, so that fetching past the end of one begins on the next."""
        spec = self._spec
        norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
        if spec.sandwich_norms:
            norms["attention_out_norm"] = "post_attention_layernorm"
            norms["mlp_norm"] = "pre_feedforward_layernorm"
            norms["mlp_out_norm"] = "post_feedforward_layernorm"
        if spec.qk_norm:
            norms |= {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
        for layer in range(len(self._config.layout.layer_windows)):
            for name, source in norms.items():
                yield f"{layer}.{name}", self._read(f"layers.{layer}.{source}.weight", "float32") + spec.norm_offset
            for name, sources in _PRODUCTS.items():
                yield from self._product(f"{layer}.{name}", [f"layers.{layer}.{source}" for source in sources])
        yield "norm", self._read("norm.weight", "float32") + spec.norm_offset
        if spec.tied_embeddings or self._config.shard.rank == 0:
            yield from self._product("head", ["embed_tokens" if spec.tied_embeddings else "lm_head"])
        if not spec.tied_embeddings:
            yield from self._product("embedding", ["embed_tokens"])

    def _product(self, name: str, sources: list[str]) -> Iterator[tuple[str, np.ndarray]]:
        isa, gated = self._isa, name.endswith("gate_up")
        parts = [self._read(f"{source}.weight", self._config.weight_dtype) for source in sources]
        if any(f"{source}.bias" in self._weights for source in sources):
            biases = [
                self._read(bias, "float32") if (bias := f"{source}.bias") in self._weights else np.zeros(len(part), "f")
                for source, part in zip(sources, parts, strict=True)
            ]
            yield f"{name}.bias", self._in_panels([bias[:, None] for bias in biases], gated).reshape(-1)
        pair = pair_of(parts[0].dtype)
        panels = _pad(self._in_panels(parts, gated), 2, pair)
        pairs = panels.view(f"u{pair * panels.itemsize}").transpose(0, 2, 1)  # moved as one word, for speed
        yield name, np.ascontiguousarray(pairs).view(panels.dtype).reshape(len(panels), -1, isa.panel, pair)

    def _in_panels(self, parts: list[np.ndarray], gated: bool) -> np.ndarray:
        """[panels, outputs of a panel, depth]. Gated parts take half of each panel; others follow one another."""
        panel, depth = self._isa.panel, parts[0].shape[1]
        if gated:
            return np.concatenate([_pad(part, 0, panel // 2).reshape(-1, panel // 2, depth) for part in parts], axis=1)
        return _pad(np.concatenate(parts) if len(parts) > 1 else parts[0], 0, panel).reshape(-1, panel, depth)

    def _read(self, name: str, dtype: DType) -> np.ndarray:
        import torch

        tensor = self._weights[name].to(getattr(torch, dtype)).contiguous()
        return tensor.view(torch.uint8).numpy().view(NUMPY_TYPES[dtype])


def _pad(array: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    extra = round_up(array.shape[axis], multiple) - array.shape[axis]
    return np.pad(array, [(0, extra * (each == axis)) for each in range(array.ndim)]) if extra else array
