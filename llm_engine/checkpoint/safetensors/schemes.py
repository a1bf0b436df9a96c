"""A scheme is one way in which safetensors files store a quantised matrix, as several tensors of one module.

A scheme's `repr` is part of the id of its weights, and so of every stored key.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np

from llm_engine.checkpoint.quantization.quantized import MXFP4, NVFP4, QuantizedMatrix, mxfp4_scales
from llm_engine.checkpoint.tensors import FLOAT_DTYPES, TensorHeader
from llm_engine.spec.formats import WeightFormat

Shape = tuple[int, int]  # outputs, inputs
Parts = Mapping[str, TensorHeader]  # a module's tensors, by the last part of their names
Unpacked = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # codes, scales, and any zero points
Load = Callable[[str], np.ndarray]
"""This reads a tensor of the module by the last part of its name. Scales come as float32, and FP8 as its bytes."""


class Contradiction(Exception):
    """A module's tensors are not what the scheme calls for. The message says how."""


class Expected(NamedTuple):
    """A tensor must have one of these types and one of these shapes."""

    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Scheme(ABC):
    """A weight is `scale * (code - zero point)`. Each `group` of inputs has its own scale and zero point."""

    bits: int
    group: int | None  # None for the whole row
    symmetric: bool  # every zero point is the middle of the codes' range

    codes_name: ClassVar[str]
    codes_dimensions: ClassVar[int] = 2
    scales_name: ClassVar[str]
    groups_name: ClassVar[str] = "g_idx"  # this optional tensor gives each input's group

    def stores(self, parts: Parts) -> bool:
        """Tell whether a module with these tensors is quantised in this way."""
        return self.codes_name in parts and parts[self.codes_name].dtype not in FLOAT_DTYPES

    def describe(self, parts: Parts, load: Load) -> TensorHeader:
        """Return the header of the module's matrix, or raise `Contradiction`. No weights are read."""
        if len(stored := parts[self.codes_name].shape) != self.codes_dimensions or not all(stored):
            raise Contradiction(f"{self.codes_name} is not a matrix")
        if "pre_quant_scale" in parts:
            raise Contradiction("pre_quant_scale smooths the inputs, which is not supported")
        shape = self._shape(parts, load)
        expected = self._expected(shape, parts) | ({"bias": _floats(shape[:1])} if "bias" in parts else {})
        if self.groups_name in parts:
            expected[self.groups_name] = Expected(("I32", "I64"), (shape[1:],))
        for name, (dtypes, shapes) in expected.items():
            if name not in parts:
                raise Contradiction(f"{name} is missing")
            if (found := parts[name]).dtype not in dtypes or found.shape not in shapes:
                wanted = f"{' or '.join(dtypes)} {list(shapes[0])}"
                raise Contradiction(f"{name} is {found.dtype} {list(found.shape)}, not {wanted}")
        return TensorHeader(parts[self.codes_name].dtype, shape, self._format(shape, parts, load))

    def _format(self, shape: Shape, parts: Parts, load: Load) -> WeightFormat:
        fp8 = parts[self.codes_name].dtype == "F8_E4M3"
        return WeightFormat(
            self.bits,
            self.group if self._groups(shape) > 1 else None,
            zero=self._middle if self.symmetric and not fp8 else 0,
            levels="fp8" if fp8 else "linear",
            scale_dtype=FLOAT_DTYPES[parts[self._scales_name(parts)].dtype],
            offsets=not self.symmetric,
            offset_multipliers=not self.symmetric,
            permuted=self.groups_name in parts and self._is_permuted(load(self.groups_name)),
        )

    def read(self, header: TensorHeader, parts: Parts, load: Load) -> QuantizedMatrix:
        """Return the whole matrix that `describe` gave this header, or raise `Contradiction`."""
        assert header.format
        shape = header.shape[0], header.shape[1]
        codes, scales, zero_points = self._unpack(shape, parts, load)
        if not np.isfinite(scales).all():
            raise Contradiction("a scale is no number")
        order = None
        if header.format.permuted:
            order = np.argsort(load(self.groups_name), kind="stable").astype(np.int32)
            codes = codes[:, order]
        codes, scales = np.ascontiguousarray(codes), np.ascontiguousarray(scales)
        if self.symmetric:
            return QuantizedMatrix(header.format, codes, scales, order=order)
        assert zero_points is not None
        return QuantizedMatrix(header.format, codes, scales, -scales, None, np.ascontiguousarray(zero_points), order)

    @abstractmethod
    def _shape(self, parts: Parts, load: Load) -> Shape:
        """Return the shape of the matrix."""

    @abstractmethod
    def _expected(self, shape: Shape, parts: Parts) -> dict[str, Expected]:
        """Return the tensors that store a matrix of this shape."""

    @abstractmethod
    def _unpack(self, shape: Shape, parts: Parts, load: Load) -> Unpacked:
        """Return the codes, [outputs, inputs], and the scales and zero points, [outputs, groups]."""

    @property
    def _middle(self) -> int:
        return 2 ** (self.bits - 1)

    def _scales_name(self, parts: Parts) -> str:
        return self.scales_name

    def _groups(self, shape: Shape) -> int:
        return -(-shape[1] // (self.group or shape[1]))

    def _words(self, values: int) -> int:
        return -(-values * self.bits // 32)

    def _is_permuted(self, groups: np.ndarray) -> bool:
        in_order = np.arange(len(groups)) // (self.group or len(groups))
        if not np.array_equal(np.sort(groups), in_order):
            raise Contradiction(f"{self.groups_name} does not put the inputs into groups of the stated size")
        return not np.array_equal(groups, in_order)

    def _split_words(self, words: np.ndarray, count: int) -> np.ndarray:
        """Return the first `count` values of each row of 32-bit words, which hold them from the lowest bit up."""
        packed = np.ascontiguousarray(words).view(np.uint8)
        if 8 % self.bits == 0:
            fields = [packed >> shift & 2**self.bits - 1 for shift in range(0, 8, self.bits)]
            return np.stack(fields, axis=-1).reshape(len(words), -1)[:, :count]
        bits = np.unpackbits(packed, axis=1, count=count * self.bits, bitorder="little")
        return np.packbits(bits.reshape(len(words), count, self.bits), axis=2, bitorder="little")[:, :, 0]


@dataclass(frozen=True)
class GPTQ(Scheme):
    """GPTQ packs the codes along the inputs, and the zero points along the outputs."""

    zero_shift: int = 1  # its first version stores each zero point minus one
    has_asymmetric_twin: bool = field(default=False, repr=False)  # other modules differ only in their zero points

    codes_name, scales_name = "qweight", "scales"

    def _format(self, shape: Shape, parts: Parts, load: Load) -> WeightFormat:
        if self.has_asymmetric_twin:
            self._zero_points(shape, load)
        return super()._format(shape, parts, load)

    def _shape(self, parts: Parts, load: Load) -> Shape:
        words, outputs = parts["qweight"].shape
        return outputs, words * 32 // self.bits

    def _expected(self, shape: Shape, parts: Parts) -> dict[str, Expected]:
        outputs, inputs = shape
        groups = self._groups(shape)
        return {
            "qweight": _integers((self._words(inputs), outputs)),
            "scales": _floats((groups, outputs)),
            "qzeros": _integers((groups, self._words(outputs))),
        }

    def _unpack(self, shape: Shape, parts: Parts, load: Load) -> Unpacked:
        return self._split_words(load("qweight").T, shape[1]), load("scales").T, self._zero_points(shape, load)

    def _zero_points(self, shape: Shape, load: Load) -> np.ndarray | None:
        stored = self._split_words(load("qzeros"), shape[0]).T
        if not self.symmetric:
            return (stored + self.zero_shift) & (2**self.bits - 1)
        # The kernels for symmetric weights never read qzeros, so writers store it in either version under either name.
        if not ((stored == self._middle).all() or (stored == self._middle - 1).all()):
            raise Contradiction("qzeros does not agree with `sym`")
        return None


@dataclass(frozen=True)
class AWQ(Scheme):
    """AWQ's GEMM version packs eight outputs into a word, the even ones first."""

    codes_name, scales_name = "qweight", "scales"

    def _shape(self, parts: Parts, load: Load) -> Shape:
        inputs, words = parts["qweight"].shape
        return words * 8, inputs

    def _expected(self, shape: Shape, parts: Parts) -> dict[str, Expected]:
        outputs, inputs = shape
        groups = self._groups(shape)
        return {
            "qweight": _integers((inputs, outputs // 8)),
            "scales": _floats((groups, outputs)),
            "qzeros": _integers((groups, outputs // 8)),
        }

    def _unpack(self, shape: Shape, parts: Parts, load: Load) -> Unpacked:
        places = np.arange(shape[0]).reshape(-1, 2, 4).swapaxes(1, 2).flatten()
        codes, zero_points = (self._split_words(load(name), shape[0]).T[places] for name in ("qweight", "qzeros"))
        return codes, load("scales").T, zero_points


@dataclass(frozen=True)
class PackedIntegers(Scheme):
    """The `pack-quantized` format of compressed-tensors packs the codes along the inputs."""

    codes_name, scales_name, groups_name = "weight_packed", "weight_scale", "weight_g_idx"

    def _shape(self, parts: Parts, load: Load) -> Shape:
        if parts.get("weight_shape") not in (TensorHeader("I64", (2,)), TensorHeader("I32", (2,))):
            raise Contradiction("weight_shape is missing or is not two integers")
        outputs, inputs = load("weight_shape").tolist()
        if min(outputs, inputs) < 1:
            raise Contradiction(f"weight_shape is {[outputs, inputs]}")
        return outputs, inputs

    def _expected(self, shape: Shape, parts: Parts) -> dict[str, Expected]:
        outputs, inputs = shape
        groups = self._groups(shape)
        expected = {
            "weight_packed": _integers((outputs, self._words(inputs))),
            "weight_scale": _floats((outputs, groups)),
        }
        return (
            expected if self.symmetric else expected | {"weight_zero_point": _integers((self._words(outputs), groups))}
        )

    def _unpack(self, shape: Shape, parts: Parts, load: Load) -> Unpacked:
        zero_points = None if self.symmetric else self._split_words(load("weight_zero_point").T, shape[0]).T
        return self._split_words(load("weight_packed"), shape[1]), load("weight_scale"), zero_points


@dataclass(frozen=True)
class OneBytePerWeight(Scheme):
    """INT8 and FP8 weights keep their own shape. One scale serves a row, a block of rows or the whole matrix."""

    fp8: bool = False
    scale_rows: int | None = 1  # so many outputs share a scale; None for all

    codes_name, scales_name, groups_name = "weight", "weight_scale", "weight_g_idx"

    def _scales_name(self, parts: Parts) -> str:
        return "weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"  # both are multiplied by

    def _shape(self, parts: Parts, load: Load) -> Shape:
        outputs, inputs = parts["weight"].shape
        return outputs, inputs

    def _expected(self, shape: Shape, parts: Parts) -> dict[str, Expected]:
        grid = -(-shape[0] // (self.scale_rows or shape[0])), self._groups(shape)
        shapes = [grid, *([grid[:1]] if grid[1] == 1 else []), *([()] if grid == (1, 1) else [])]
        shapes.append((grid[0], 1, grid[1], 1))  # ModelOpt keeps an axis for the rows and the columns of a block.
        expected = {
            "weight": Expected(("F8_E4M3" if self.fp8 else "I8",), (shape,)),
            self._scales_name(parts): _floats(*shapes),
        }
        return expected if self.symmetric else expected | {"weight_zero_point": Expected(("I8",), tuple(shapes))}

    def _unpack(self, shape: Shape, parts: Parts, load: Load) -> Unpacked:
        def for_each_row(values: np.ndarray) -> np.ndarray:
            return values.reshape(-1, self._groups(shape))[np.arange(shape[0]) // (self.scale_rows or shape[0])]

        codes = load("weight") if self.fp8 else self._unsigned(load("weight"))
        if self.fp8 and (codes & 0x7F).max() == 0x7F:
            raise Contradiction("a weight is no number")
        zero_points = None if self.symmetric else for_each_row(self._unsigned(load("weight_zero_point")))
        return codes, for_each_row(load(self._scales_name(parts))), zero_points

    def _unsigned(self, values: np.ndarray) -> np.ndarray:
        codes = np.atleast_1d(values).view(np.uint8) + self._middle
        if int(codes.max()) >> self.bits:
            raise Contradiction(f"a value has more than {self.bits} bits")
        return codes


@dataclass(frozen=True)
class Mxfp4(Scheme):
    """MXFP4 packs two FP4 values into a byte, and gives each block of 32 a scale that is a power of two."""

    codes_name, scales_name, codes_dimensions = "blocks", "scales", 3

    def _format(self, shape: Shape, parts: Parts, load: Load) -> WeightFormat:
        return MXFP4

    def _shape(self, parts: Parts, load: Load) -> Shape:
        outputs, blocks, _ = parts["blocks"].shape
        return outputs, blocks * 32

    def _expected(self, shape: Shape, parts: Parts) -> dict[str, Expected]:
        grid = shape[0], self._groups(shape)
        return {"blocks": Expected(("U8",), ((*grid, 16),)), "scales": Expected(("U8",), (grid,))}

    def _unpack(self, shape: Shape, parts: Parts, load: Load) -> Unpacked:
        return self._split_words(load("blocks").reshape(shape[0], -1), shape[1]), mxfp4_scales(load("scales")), None


@dataclass(frozen=True)
class PackedMxfp4(Scheme):
    """compressed-tensors and AutoRound store MXFP4 as a matrix of bytes, under names of their own."""

    codes_name, scales_name = "weight_packed", "weight_scale"

    def _format(self, shape: Shape, parts: Parts, load: Load) -> WeightFormat:
        return MXFP4

    def _shape(self, parts: Parts, load: Load) -> Shape:
        outputs, row_bytes = parts[self.codes_name].shape
        return outputs, 2 * row_bytes

    def _expected(self, shape: Shape, parts: Parts) -> dict[str, Expected]:
        return {
            self.codes_name: Expected(("U8",), (parts[self.codes_name].shape,)),
            "weight_scale": Expected(("U8",), ((shape[0], self._groups(shape)),)),
        }

    def _unpack(self, shape: Shape, parts: Parts, load: Load) -> Unpacked:
        return self._split_words(load(self.codes_name), shape[1]), mxfp4_scales(load("weight_scale")), None


@dataclass(frozen=True)
class Nvfp4(PackedMxfp4):
    """NVFP4 packs its codes as MXFP4 does. Each 16 have a scale in FP8, and the whole matrix has one more.

    compressed-tensors and AutoRound store the inverse of the matrix's scale.
    """

    matrix_scale_name: ClassVar[str] = "weight_global_scale"

    def read(self, header: TensorHeader, parts: Parts, load: Load) -> QuantizedMatrix:
        multipliers = load("weight_scale")
        if multipliers.max() >= 0x7F:
            raise Contradiction("a scale is negative or no number")
        return replace(super().read(header, parts, load), scale_multipliers=multipliers.astype(np.int8))

    def _format(self, shape: Shape, parts: Parts, load: Load) -> WeightFormat:
        return NVFP4

    def _expected(self, shape: Shape, parts: Parts) -> dict[str, Expected]:
        return super()._expected(shape, parts) | {
            "weight_scale": Expected(("F8_E4M3",), ((shape[0], self._groups(shape)),)),
            self.matrix_scale_name: _floats((1,), ()),
        }

    def _unpack(self, shape: Shape, parts: Parts, load: Load) -> Unpacked:
        scale = self._matrix_scale(load(self.matrix_scale_name))
        return self._split_words(load(self.codes_name), shape[1]), np.full((shape[0], 1), scale / 2), None

    def _matrix_scale(self, stored: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # `read` refuses a scale that is not finite.
            return 1 / stored


@dataclass(frozen=True)
class ModelOptNvfp4(Nvfp4):
    """ModelOpt stores the matrix's scale itself."""

    codes_name, matrix_scale_name = "weight", "weight_scale_2"

    def _matrix_scale(self, stored: np.ndarray) -> np.ndarray:
        return stored


def _floats(*shapes: tuple[int, ...]) -> Expected:
    return Expected(tuple(FLOAT_DTYPES), shapes)


def _integers(shape: tuple[int, ...]) -> Expected:
    return Expected(("I32",), (shape,))
