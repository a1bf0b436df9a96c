"""The parts of a kernel that write a token's key and value in the int8 KV format of `cache/layout.py`."""

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import Variable, loop, spans
from llm_engine.backends.cpu.codegen.values import F32, I8, I32, Value, constant, lane_numbers, maximum, select
from llm_engine.backends.cpu.functions import reduce
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.pages import KEYS, VALUES, Page
from llm_engine.cache.layout import INT8_LEAST_PEAK, INT8_MAX, hadamard_size

_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float's lowest bits.


def hadamard(head: Array, dim: int) -> None:
    """Apply the orthonormal Hadamard transform in place. Done to a query and to a key, it keeps their product."""
    size = hadamard_size(dim)
    with loop(0, dim, size) as start:
        x = head[start].load(size)
        for stage in range(size.bit_length() - 1):
            signs = select((lane_numbers(size) & 1 << stage).equals(0), constant(1.0, size), -1.0)
            x = x.shuffle([lane ^ 1 << stage for lane in range(size)]) + x * signs
        head[start].store(x * size**-0.5)


def quantize_into(isa: Instructions, page: Page, token: Value, key: Array, value: Array, dim: int) -> None:
    """Write the codes and the scales of one token's key and value into a page."""
    for kind, row, store in ((KEYS, key, page.store_key), (VALUES, value, page.store_value)):
        scale = _peak(isa, row, dim) * (1 / INT8_MAX)
        page.scale(kind, token).store(scale)
        for start, width in spans(dim, isa.lanes):
            store(
                token, start, (row[start].load(width) / scale + _ROUNDER).convert("bitcast", I32).convert("trunc", I8)
            )


def _peak(isa: Instructions, row: Array, dim: int) -> Value:
    """Return the largest magnitude. The bits are compared as integers, so that a NaN wins and reaches the scale."""
    peaks = Variable(constant(INT8_LEAST_PEAK, isa.lanes).convert("bitcast", I32))
    for start, width in spans(dim, isa.lanes):
        magnitudes = row[start].load_bits(width) << 1 >> 1
        peaks.set(maximum(peaks.get(), magnitudes.shuffle([min(lane, width) for lane in range(isa.lanes)])))
    return reduce(maximum, peaks.get()).convert("bitcast", F32)
