"""Quantise each token's activations by themselves, to 8 bits, in groups along the inputs."""

from dataclasses import dataclass

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array, scratch
from llm_engine.backends.cpu.codegen.flow import spans
from llm_engine.backends.cpu.codegen.values import F32, I32, Index, Value, maximum, vector
from llm_engine.backends.cpu.functions import ROUNDER, reduce, reduce_each
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import round_up
from llm_engine.backends.cpu.products.dot import ByteDot, Fp8Dot
from llm_engine.backends.cpu.rows import task_rows
from llm_engine.spec.formats import GROUP, WeightFormat

_RUN_GROUPS = 8
"""So many groups are quantised side by side, and share the folding of their lanes and one division."""


@dataclass(frozen=True)
class Rounding:
    """How a product wants its activations. A group has a summary: its scale, and a sum for each of its parts."""

    inputs: int
    parts: int  # of a group, each with a scale of its own in the weights
    bounds_pairs: bool  # whether the sum of each two neighbouring activations must be in range too
    zero: int | None  # a sum is an integer, times minus this; with None it is a float, to multiply an offset

    @classmethod
    def of(cls, dot: ByteDot, weight_format: WeightFormat, inputs: int) -> "Rounding":
        zero = None if weight_format.offsets else dot.zero
        return cls(inputs, 2 if weight_format.sub_block == GROUP // 2 else 1, dot.bounds_pairs, zero)

    @property
    def has_offsets(self) -> bool:
        return self.zero is None

    @property
    def groups(self) -> int:
        return -(-self.inputs // GROUP)

    @property
    def summary_words(self) -> int:
        """Return the size of one row's summaries."""
        return round_up(self.groups, _RUN_GROUPS) * (1 + self.parts)

    def sums_start(self, part: int) -> int:
        """Return where the sums of one part of each group begin in a row's summaries. The scales come first."""
        return round_up(self.groups, _RUN_GROUPS) * (1 + part)


def quantize_rows(
    isa: Instructions,
    task: Value,
    rows: Array,
    source: Array,
    order: Array | None,
    activations: Array,
    summaries: Array,
    rounding: Rounding,
) -> None:
    """Fill `activations` [rows, inputs] and `summaries` [rows, `rounding.summary_words`] from `source`."""
    with task_rows(task, rows) as row:
        quantize_row(isa, source[row], order, activations[row], summaries[row], rounding)


def quantize_row(
    isa: Instructions, source: Array, order: Array | None, activations: Array, summaries: Array, rounding: Rounding
) -> None:
    """Quantise one token's activations. Column j of the weights takes the input `order[j]`."""
    for start, size in spans(rounding.inputs, _RUN_GROUPS * GROUP):
        groups = [_load_group(source, order, start + at, min(GROUP, size - at)) for at in range(0, size, GROUP)]
        scales = summaries[start // GROUP]
        if activations.dtype == np.float32:
            for index, x in enumerate(groups):
                activations[start + index * GROUP].store(x * Fp8Dot.HALF_SCALE)
                scales[index].store(Fp8Dot.HALF_SCALE)
            continue
        sizes = [reduce(maximum, _sizes(x, rounding.bounds_pairs), isa.lanes) for x in groups]
        largest = reduce_each(maximum, sizes).convert("bitcast", F32)
        scales.store(largest * (1 / 127))
        factors = scratch(np.float32, _RUN_GROUPS)
        factors.store(127.0 / maximum(1e-30, largest))
        factors.keep_in_memory()  # A lane is spread faster from there.
        codes = []
        for index, x in enumerate(groups):
            shifted = (x * factors[index].load() + ROUNDER).convert("bitcast", I32)
            activations[start + index * GROUP].store(shifted)
            codes.append(shifted - int(np.float32(ROUNDER).view(np.int32)))
        for part in range(rounding.parts):
            lanes = list(range(part * GROUP // rounding.parts, (part + 1) * GROUP // rounding.parts))
            sums = reduce_each(Value.__add__, [reduce(Value.__add__, x.shuffle(lanes), isa.lanes) for x in codes])
            place = summaries[start // GROUP + rounding.sums_start(part)]
            if rounding.zero is None:
                place.store(sums.convert("sitofp", F32))
            else:
                place.store_bits(sums * -rounding.zero)


def _load_group(source: Array, order: Array | None, start: Index, width: int) -> Value:
    """Load `width` inputs, and fill the group with zeros."""
    if order is None:
        x = source[start].load(width)
    else:
        x = vector([source[order[start + at].load()].load() for at in range(width)])
    return x.shuffle([min(lane, width) for lane in range(GROUP)])


def _sizes(x: Value, bounds_pairs: bool) -> Value:
    """Return the magnitudes as integers. A NaN is then the largest, and so reaches the result through the scale."""
    bounded = [x, x + x.shuffle([lane ^ 1 for lane in range(GROUP)])] if bounds_pairs else [x]
    sizes = [each.convert("bitcast", I32) & 0x7FFFFFFF for each in bounded]
    return maximum(sizes[0], sizes[-1])
