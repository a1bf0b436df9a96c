"""How quantised weights lie in memory: `pack_panels` writes that layout, and `Group` reads it in a kernel.

A panel holds a few neighbouring outputs as one stream of blocks along the inputs. A block begins with each output's
scale, then its offset, then its multipliers for each sub-block. The codes follow, group by group. Their bits are split
into planes of 8, 4, 2 or 1, and a 32-bit word of a plane holds one output's bits for as many steps as fit.
The place of a plane's lowest bit in a code is also the index of its first word.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import NUMPY_TYPES, Array
from llm_engine.backends.cpu.codegen.narrow import from_float16
from llm_engine.backends.cpu.codegen.values import F32, I16, I32, Index, Value, constant, minimum
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import pad
from llm_engine.backends.cpu.products.dot import STEP, look_up, zero_code
from llm_engine.checkpoint.quantization.bit_planes import planes_of
from llm_engine.checkpoint.quantization.quantized import QuantizedMatrix, exponents_of
from llm_engine.spec.formats import GROUP, LEVEL_TABLES, WeightFormat

STEPS = GROUP // STEP


def pack_panels(parts: list[QuantizedMatrix], in_panels: Callable[[list[np.ndarray]], np.ndarray]) -> np.ndarray:
    """Return [panels, bytes]. `in_panels` arranges the parts' [outputs, n] as [panels, outputs of a panel, n]."""
    weight_format, inputs = parts[0].format, parts[0].codes.shape[1]
    groups, per_block = -(-inputs // GROUP), weight_format.block_inputs(inputs) // GROUP

    def field(name: str) -> list[np.ndarray]:
        """Return the field as [panels, n, outputs of a panel], or nothing if the format lacks it."""
        arrays = [getattr(part, name) for part in parts]
        return [] if arrays[0] is None else [in_panels(arrays).transpose(0, 2, 1)]

    floats = [_narrow(each, weight_format) for each in field("scales") + field("offsets")]
    multipliers: list[np.ndarray] = [
        each.view(np.uint8) for each in field("scale_multipliers") + field("offset_multipliers")
    ]
    if weight_format.nibble_multipliers:
        multipliers = [multipliers[0] | multipliers[1] << 4]
    multipliers = [pad(each, 1, _sub_blocks(weight_format, 1)) for each in multipliers]
    codes = pad(in_panels([part.codes for part in parts]), 2, GROUP).view(np.uint32)
    steps = codes.reshape(len(codes), -1, groups, STEPS).transpose(3, 0, 2, 1)  # [step, panels, groups, outputs]
    words = np.zeros((len(codes), groups, weight_format.bits, codes.shape[1]), np.uint32)
    for width, lowest in planes_of(weight_format.bits):
        for step in range(STEPS):
            word, shift = divmod(step * width, 8)
            words[:, :, lowest + word] |= (steps[step] >> lowest & (2**width - 1) * 0x01010101) << shift

    pieces = []
    for block, first in enumerate(range(0, groups, per_block)):
        count = min(per_block, groups - first)
        first_sub_block = block * _sub_blocks(weight_format, per_block)
        pieces += [each[:, block] for each in floats]
        pieces += [each[:, first_sub_block:][:, : _sub_blocks(weight_format, count)] for each in multipliers]
        pieces.append(words[:, first : first + count])
    return np.concatenate([np.ascontiguousarray(each).view(np.uint8).reshape(len(codes), -1) for each in pieces], 1)


def _narrow(values: np.ndarray, weight_format: WeightFormat) -> np.ndarray:
    if weight_format.scale_dtype == "e8m0":
        return exponents_of(values)
    if weight_format.scale_dtype == "bfloat16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(NUMPY_TYPES[weight_format.scale_dtype])


def _sub_blocks(weight_format: WeightFormat, groups: int) -> int:
    return groups * GROUP // weight_format.sub_block if weight_format.sub_block else 1


class Group:
    """It emits the reads of one group of a panel. `column` is the first of a vector's outputs within the panel."""

    def __init__(
        self, isa: Instructions, weight_format: WeightFormat, panel: Array, inputs: int, number: Value
    ) -> None:
        """The group is the one of this `number` in a panel whose rows have `inputs` weights."""
        groups, per_block = -(-inputs // GROUP), weight_format.block_inputs(inputs) // GROUP
        block = number // per_block if groups > per_block else constant(0)
        self._isa, self._format, self._index = isa, weight_format, number - block * per_block
        self._block = panel.skip_bytes(block * (weight_format.row_bytes(per_block * GROUP) * isa.panel))
        own_groups = minimum(per_block, groups - block * per_block) if groups % per_block else per_block
        self._sub_blocks = own_groups * _sub_blocks(weight_format, 1) if weight_format.sub_block else 1
        header_bytes = self._sub_blocks * weight_format.multiplier_bytes + weight_format.block_header_bytes
        self.words = self._block.skip_bytes((self._index * weight_format.bits * STEP + header_bytes) * isa.panel)
        self._table, self.zero = LEVEL_TABLES.get(weight_format.levels), zero_code(weight_format)

    def codes(self, step: int, column: Index) -> Value:
        """Return four codes in each lane. But for FP8, a code's level is the code minus `zero`."""
        isa, planes = self._isa, []
        for width, lowest in planes_of(self._format.bits):
            word, shift = divmod(step * width, 8)
            place = self.words.skip_bytes(((lowest + word) * isa.panel + column) * STEP)
            bits = place.load_bits(STEP * isa.lanes).reinterpret(I32, isa.lanes)
            moved = bits >> shift - lowest if shift > lowest else bits << lowest - shift
            planes.append(moved & ((2**width - 1) << lowest) * 0x01010101)
        codes = planes[0] | planes[1] if len(planes) > 1 else planes[0]
        if self._table:
            return look_up(isa, tuple(level + self.zero for level in self._table), codes)
        return codes

    def scale(self, step: int, column: Index) -> Value:
        scale = self._float(0, column)
        if not self._format.scale_multipliers:
            return scale
        if self._format.fp8_multipliers:
            # With its exponent moved down one bit, an e4m3 number is a float16 that is 256 times too small.
            return scale * 256.0 * from_float16(self._multipliers(0, step, column).convert("zext", I16) << 7)
        multipliers = self._multipliers(0, step, column).convert("sext", I32)
        return scale * (multipliers & 15 if self._format.nibble_multipliers else multipliers).convert("sitofp", F32)

    def offset(self, step: int, column: Index) -> Value:
        offset = self._float(1, column)
        if not self._format.offset_multipliers:
            return offset
        multipliers = self._multipliers(self._format.multiplier_bytes - 1, step, column).convert("zext", I32)
        return offset * (multipliers >> 4 if self._format.nibble_multipliers else multipliers).convert("sitofp", F32)

    def _float(self, field: int, column: Index) -> Value:
        if self._format.scale_dtype == "e8m0":
            exponents = self._block.skip_bytes(column + field * self._isa.panel).load_bits(self._isa.lanes)
            return (exponents.convert("zext", I32) << 23).convert("bitcast", F32)
        floats = replace(self._block, dtype=np.dtype(NUMPY_TYPES[self._format.scale_dtype]), shape=(0,), strides=(1,))
        return floats[column + field * self._isa.panel].load(self._isa.lanes)

    def _multipliers(self, field: int, step: int, column: Index) -> Value:
        size = self._format.sub_block
        sub_block = self._index * (GROUP // size) + step * STEP // size if size else 0
        row = self._format.block_header_bytes + field * self._sub_blocks + sub_block
        return self._block.skip_bytes(row * self._isa.panel + column).load_bits(self._isa.lanes)
