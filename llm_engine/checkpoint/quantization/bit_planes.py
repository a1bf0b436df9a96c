"""Codes of any width are stored without waste as planes of 8, 4, 2 and 1 bits.

A code of 6 bits has its low 4 bits in one plane and its high 2 in the next. Within a plane, neighbouring codes share a
byte, and the first takes its lowest bits. A row holds its planes one after another, and is padded to whole groups.
"""

import numpy as np

from llm_engine.spec.formats import GROUP


def planes_of(bits: int) -> list[tuple[int, int]]:
    """List each plane's width and the place of its lowest bit in a code, with the lowest bits first."""
    return [(width, bits & -2 * width) for width in (8, 4, 2, 1) if bits & width]


def plane_columns(bits: int, inputs: int) -> list[tuple[int, int, slice]]:
    """Add to each plane which bytes it takes in a row of `inputs` codes."""
    per_bit = -(-inputs // GROUP) * GROUP // 8
    return [(width, shift, slice(shift * per_bit, (shift + width) * per_bit)) for width, shift in planes_of(bits)]


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Turn uint8 [outputs, inputs] into uint8 [outputs, padded inputs * bits / 8]."""
    packed = np.zeros((len(codes), -(-codes.shape[1] // GROUP) * GROUP * bits // 8), np.uint8)
    for width, shift, columns in plane_columns(bits, codes.shape[1]):
        for place in range(8 // width):
            fields = codes[:, place :: 8 // width] >> shift & 2**width - 1
            packed[:, columns][:, : fields.shape[1]] |= fields << place * width
    return packed


def unpack_codes(packed: np.ndarray, bits: int, inputs: int) -> np.ndarray:
    """Return the uint8 [outputs, inputs] that `pack_codes` was given."""
    codes = np.zeros((len(packed), packed.shape[1] * 8 // bits), np.uint8)
    for width, shift, columns in plane_columns(bits, inputs):
        for place in range(8 // width):
            codes[:, place :: 8 // width] |= (packed[:, columns] >> place * width & 2**width - 1) << shift
    return codes[:, :inputs]
