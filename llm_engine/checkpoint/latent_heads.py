"""List each `kv_b_proj` of a checkpoint as two matrices for each head too, and read those from it."""

from collections.abc import Mapping
from dataclasses import replace
from math import gcd
from typing import TYPE_CHECKING, Any

import numpy as np

from llm_engine.checkpoint.quantization.quantized import QuantizedMatrix
from llm_engine.checkpoint.reader import Weights
from llm_engine.checkpoint.safetensors.headers import QuantizedModule
from llm_engine.checkpoint.safetensors.schemes import OneBytePerWeight
from llm_engine.checkpoint.tensors import TensorHeader
from llm_engine.layers.latent_attention.heads import EXPANSION, HeadView, head_views
from llm_engine.layers.parts import Matrix, Norm
from llm_engine.spec.formats import GROUP, WeightFormat

if TYPE_CHECKING:
    from torch import Tensor

_SIZES = ("num_attention_heads", "qk_nope_head_dim", "v_head_dim")


def find_head_views(settings: Mapping[str, Any], tensors: Mapping[str, TensorHeader]) -> dict[str, HeadView]:
    """Return the views of all the expansions that fit the config, by the names of their modules."""
    text = settings["text_config"] if isinstance(settings.get("text_config"), dict) else settings
    if not all(isinstance(text.get(name), int) and text[name] > 0 for name in _SIZES):
        return {}
    heads, key_dim, value_dim = (text[name] for name in _SIZES)
    suffix = f".{EXPANSION}.weight"
    views: dict[str, HeadView] = {}
    for name, header in tensors.items():
        if name.endswith(suffix) and header.shape[:-1] == (heads * (key_dim + value_dim),) and header.shape[1]:
            views |= head_views(name.removesuffix(suffix), heads, key_dim, value_dim)
    return views


def head_headers(
    settings: Mapping[str, Any], tensors: Mapping[str, TensorHeader], quantized: Mapping[str, QuantizedModule]
) -> dict[str, TensorHeader]:
    """Return the tensors that the views add to a checkpoint's own."""
    if not (views := find_head_views(settings, tensors)):
        return {}
    # Keys that cannot stay quantised take a type that the model has anyway.
    has_float16 = any(header.dtype == "F16" and len(header.shape) == 2 for header in tensors.values())
    headers = {}
    for name, view in views.items():
        source = tensors[f"{view.source}.weight"]
        header = source._replace(shape=(len(view.rows), source.shape[1]))
        if view.transposed:
            header = header._replace(shape=header.shape[::-1])
        if view.transposed and source.format:
            own = _transposed_format(quantized.get(view.source), view.rows)
            header = (
                header._replace(format=own) if own else TensorHeader("F16" if has_float16 else "BF16", header.shape)
            )
        headers[f"{name}.weight"] = header
    return headers


def _transposed_format(stored: QuantizedModule | None, rows: range) -> WeightFormat | None:
    """Return the format that holds the transpose of these rows exactly, if whole groups of them share their scales."""
    if not (stored and isinstance(scheme := stored.scheme, OneBytePerWeight) and (own := stored.header.format)):
        return None
    if own.offsets or own.permuted:
        return None
    if scheme.scale_rows is None:
        return replace(own, block=None)
    block = gcd(scheme.scale_rows, rows.start)
    return None if block % GROUP else replace(own, block=block)


class HeadWeights:
    """These `Weights` give what the `stored` ones do, and the views too."""

    def __init__(
        self, stored: Weights, views: Mapping[str, HeadView], tensors: Mapping[str, TensorHeader], prefix: str
    ) -> None:
        self._stored, self._views, self._tensors, self._prefix = stored, views, tensors, prefix
        self._latest: dict[str, Tensor | QuantizedMatrix] = {}  # The heads of one source are read in a row.

    def norm(self, norm: Norm) -> "Tensor":
        return self._stored.norm(norm)

    def bias(self, matrix: Matrix) -> "Tensor | None":
        return self._stored.bias(matrix)

    def matrix(self, matrix: Matrix) -> "Tensor | QuantizedMatrix":
        """A rank holds a head's matrices whole."""
        if not (view := self._views.get(self._prefix + matrix.name)):
            return self._stored.matrix(matrix)
        source = self._source(view.source)
        if not isinstance(source, QuantizedMatrix):
            return view.cut(source).contiguous()
        part = source.cut(view.rows, range(source.codes.shape[1]))
        if not view.transposed:
            return part
        if own := self._tensors[f"{self._prefix}{matrix.name}.weight"].format:
            return _transposed(part, own)
        from llm_engine.backends.torch.linear import dequantized

        return dequantized(part).T.contiguous()

    def _source(self, module: str) -> "Tensor | QuantizedMatrix":
        if module not in self._latest:
            outputs, inputs = self._tensors[f"{module}.weight"].shape
            whole = Matrix(module.removeprefix(self._prefix), range(outputs), range(inputs))
            self._latest = {module: self._stored.matrix(whole)}
        return self._latest[module]


def _transposed(matrix: QuantizedMatrix, own: WeightFormat) -> QuantizedMatrix:
    """Return the transpose in the format `own`, each of whose blocks is rows of `matrix` that share their scales."""
    rows, columns = matrix.codes.shape
    scales = matrix.scales[:: own.block_inputs(rows), np.arange(columns) // matrix.format.block_inputs(columns)]
    return QuantizedMatrix(own, np.ascontiguousarray(matrix.codes.T), np.ascontiguousarray(scales.T))
