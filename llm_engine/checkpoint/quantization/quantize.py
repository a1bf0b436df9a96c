"""`--quantization` quantises a float checkpoint at its first start, with no calibration data.

A recipe chooses a format for each matrix. Each whole matrix is then quantised once, into the disk cache, and a rank
cuts its part from that. So the weights are the same for every degree of tensor parallelism and on every device.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from llm_engine.checkpoint.files import Checkpoint
from llm_engine.checkpoint.quantization.bit_planes import pack_codes, unpack_codes
from llm_engine.checkpoint.quantization.quantized import QuantizedMatrix
from llm_engine.checkpoint.quantization.scale_search import column_importance, quantize_rows, sampled_rows
from llm_engine.checkpoint.reader import Weights
from llm_engine.checkpoint.tensors import decoder_name
from llm_engine.config import EngineConfig, Recipe
from llm_engine.disk_cache import cached_bytes, cached_path, write_label
from llm_engine.layers.graph import Decoder
from llm_engine.layers.parts import Linear, Matrix, Norm, Shard
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import GROUP, WeightFormat

if TYPE_CHECKING:
    from torch import Tensor

QUANTIZER_VERSION = 1
"""Raise this whenever a change here or to the search changes any code or scale: it is part of every KV key."""

LEAST_BITS: dict[Recipe, float] = {"int8": 8.25, "int4": 4.25}
"""A weight takes at least this many bits, by which a model is judged before it is downloaded."""

_SPAN_WEIGHTS = 2**16  # are searched at a time, so that the search stays in the processor's cache
_READER_WEIGHTS = 2**26  # are read before the files are mapped anew, which is too slow to do for each small expert
_PROGRESS_STEP_PERCENT = 5


def choose_formats(recipe: Recipe, decoder: Decoder) -> dict[str, WeightFormat]:
    """Return the format of each matrix of a whole decoder, which follows from its role and its layer."""
    floats = {part for operation in decoder.operations for part in operation.unquantized}
    # No later layer averages out the errors of the last feed-forward layer and of the output layer.
    first_operations = [sublayer.branches[0].operation for sublayer in decoder.sublayers]
    feed_forwards = [operation for operation in first_operations if operation.mlps]
    sensitive = {*(feed_forwards[-1].weights if feed_forwards else ()), decoder.head}
    linears = [each for each in decoder.weights() if isinstance(each, Linear)]
    bits = {linear: 8 if recipe == "int8" else 5 if linear in sensitive else 4 for linear in linears}
    return {part.name: recipe_format(bits[linear]) for linear in linears for part in linear.parts if part not in floats}


def recipe_format(bits: int) -> WeightFormat:
    """Each group of inputs multiplies its row's scale by a number of its own. Below 8 bits it has an offset too."""
    scaled = WeightFormat(bits, None, scale_dtype="bfloat16", sub_block=GROUP, scale_multipliers=True)
    if bits == 8:
        return replace(scaled, zero=128)
    # A zero above the lowest code halves the range that the offsets' multipliers must cover.
    return replace(scaled, zero=2**bits // 4, offsets=True, offset_multipliers=True, nibble_multipliers=True)


class QuantizingWeights:
    """These `Weights` give a float checkpoint's matrices in the config's formats."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, open_floats: Callable[[], Weights]) -> None:
        """A reader maps its files, so `open_floats` opens a new one now and then, and the old pages are freed."""
        if config.quantizer_version != QUANTIZER_VERSION:
            raise StartError("this host would quantise the model differently; use one version of clusterctl throughout")
        self._config, self._open_floats = config, open_floats
        self._vectors, self._reader, self._read_weights = open_floats(), open_floats(), 0
        self._norm_offset, prefix = config.graph.norm_offset, config.graph.weight_prefix
        self._shapes = {decoder_name(name, prefix): each.shape for name, each in checkpoint.tensors.items()}
        self._clues = _input_clues(config.graph.for_shard(Shard()))
        identity = (QUANTIZER_VERSION, config.weights_id, config.weight_formats, self._norm_offset)
        self._cache_key = sha256(repr(identity).encode()).hexdigest()[:32]

    def norm(self, norm: Norm) -> "Tensor":
        return self._vectors.norm(norm)

    def bias(self, matrix: Matrix) -> "Tensor | None":
        return self._vectors.bias(matrix)

    def matrix(self, matrix: Matrix) -> "Tensor | QuantizedMatrix":
        if matrix.name not in self._config.weight_formats:
            return self._vectors.matrix(matrix)
        weight_format = self._config.weight_formats[matrix.name]
        inputs = self._shapes[matrix.name][1]
        rows = self._cached_rows(matrix.name)[matrix.outputs.start : matrix.outputs.stop]
        terms = {name: rows[name] for name in rows.dtype.names or ()}
        terms["codes"] = unpack_codes(rows["codes"], weight_format.bits, inputs)
        return QuantizedMatrix(weight_format, **terms).cut(range(len(rows)), matrix.inputs)

    def fill_cache(self, threads: int, progress: Callable[[str], None]) -> None:
        """Quantise every matrix, unless an earlier start has. A start that was interrupted goes on where it was."""
        config, done, next_percent = self._config, 0, 0
        if all(cached_path(self._cache_name(name)).exists() for name in config.weight_formats):
            return
        total = sum(prod(self._shapes[name]) for name in config.weight_formats)
        for name in config.weight_formats:
            if (percent := 100 * done // total) >= next_percent:
                progress(f"Quantising {config.model} to {config.quantization}: {percent}%")
                next_percent = percent + _PROGRESS_STEP_PERCENT
            self._cached_rows(name, threads)
            write_label(self._cache_name(name), f"{config.model} in {config.quantization}")
            done += prod(self._shapes[name])
        progress(f"Quantising {config.model} to {config.quantization}: 100%")

    def empty_cache(self) -> None:
        """Remove the quantised matrices from the disk cache. Any that is read later is quantised again."""
        for name in self._config.weight_formats:
            with suppress(OSError):
                cached_path(self._cache_name(name)).unlink()

    def _cache_name(self, name: str) -> str:
        return f"quantized/{self._cache_key}-{name}"

    def _cached_rows(self, name: str, threads: int = 1) -> np.ndarray:
        """Map the records of a whole matrix's rows, and quantise it first if the cache lacks it."""
        record = _row_record(self._config.weight_formats[name], self._shapes[name][1])
        content = cached_bytes(self._cache_name(name), lambda: self._quantize(name, record, threads))
        return np.frombuffer(content, record)

    def _quantize(self, name: str, record: np.dtype, threads: int) -> Iterator[bytes]:
        """Yield the records of a whole matrix's rows, in order."""
        outputs, inputs = self._shapes[name]
        weight_format = self._config.weight_formats[name]
        importance, span = self._importance(name, inputs), max(1, _SPAN_WEIGHTS // inputs)
        floats = self._floats(name)

        def quantize_span(start: int) -> bytes:
            values = self._finite(name, floats[start : start + span])
            quantized = quantize_rows(values, importance, weight_format)
            rows = np.empty(len(values), record)
            packed = replace(quantized, codes=pack_codes(quantized.codes, weight_format.bits))
            for term in record.names or ():
                rows[term] = getattr(packed, term)
            return rows.tobytes()

        with ThreadPoolExecutor(threads) as pool:
            yield from pool.map(quantize_span, range(0, outputs, span))

    def _importance(self, name: str, inputs: int) -> np.ndarray:
        """Return what an error in each column costs, which is the mean square of its input, as far as weights tell."""
        if not (clues := self._clues.get(name)):
            return np.ones(inputs, np.float32)
        floats = self._floats(clues.matrix)
        sample = self._finite(clues.matrix, floats[sampled_rows(len(floats))])
        importance = column_importance(sample, either_way=clues.is_head)
        if clues.norm is None:
            return importance
        return importance * np.square(self.norm(clues.norm).numpy() + np.float32(self._norm_offset))

    def _floats(self, name: str) -> "Tensor":
        outputs, inputs = self._shapes[name]
        self._read_weights += outputs * inputs
        if self._read_weights > _READER_WEIGHTS:
            self._reader, self._read_weights = self._open_floats(), outputs * inputs
        floats = self._reader.matrix(Matrix(name, range(outputs), range(inputs)))
        assert not isinstance(floats, QuantizedMatrix), "the planner refuses to quantise twice"
        return floats

    def _finite(self, name: str, rows: "Tensor") -> np.ndarray:
        if not np.isfinite(values := rows.float().numpy()).all():
            raise StartError(f"{name} of {self._config.model} holds NaN or infinity; download the model again")
        return values


class _InputClues(NamedTuple):
    """These weights show which of a matrix's inputs are large."""

    matrix: str  # it reads the same inputs
    norm: Norm | None  # it has scaled them
    is_head: bool = False


def _input_clues(decoder: Decoder) -> dict[str, _InputClues]:
    """Return the clues for each matrix that has some. The attention's output and an untied embedding have none."""
    assert decoder.head
    clues = {decoder.head.name: _InputClues(decoder.head.name, decoder.norm, is_head=True)}
    for branch in decoder.branches:
        operation, mlps = branch.operation, branch.operation.mlps
        first = next(each for each in operation.weights if isinstance(each, Linear))
        for parts in [mlp.gate_up.parts for mlp in mlps] or [first.parts]:
            # Of the parts, the last (the value or up projection) follows the size of its inputs most closely.
            clues |= {part.name: _InputClues(parts[-1].name, branch.input_norm) for part in parts}
        clues |= {mlp.out.name: _InputClues(mlp.out.name, None) for mlp in mlps}
    return clues


def _row_record(weight_format: WeightFormat, inputs: int) -> np.dtype:
    """Return how the disk cache holds one row. The fields are those of a `QuantizedMatrix`, with the codes packed."""
    groups, blocks = -(-inputs // GROUP), -(-inputs // weight_format.block_inputs(inputs))
    fields = [("codes", "u1", (groups * GROUP * weight_format.bits // 8,))]
    fields += [("scales", "<f4", (blocks,)), ("scale_multipliers", "i1", (groups,))]
    if weight_format.offsets:
        fields += [("offsets", "<f4", (blocks,)), ("offset_multipliers", "u1", (groups,))]
    return np.dtype(fields)
