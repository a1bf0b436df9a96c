"""Codes of any width are stored without waste as planes of 8, 4, 2 and 1 bits.

A code of 6 bits has its low 4 bits in one plane and its high 2 in the next. Within a plane, neighbouring codes share a
byte, and the first takes its lowest bits. A row holds its planes one after another, and is padded to whole groups.
"""

from typing import NamedTuple

import numpy as np

from llm_engine.spec.formats import GROUP


class Plane(NamedTuple):
    """A plane holds `width` bits of each code, from bit `shift` up, in these `columns` of a row's bytes."""

    width: int
    shift: int
    columns: slice


def planes_of(bits: int, inputs: int) -> list[Plane]:
    """List the planes of a row of `inputs` codes, with the lowest bits first."""
    planes, shift, bytes_per_bit = [], 0, -(-inputs // GROUP) * GROUP // 8
    for width in (8, 4, 2, 1):
        if bits & width:
            planes.append(Plane(width, shift, slice(shift * bytes_per_bit, (shift + width) * bytes_per_bit)))
            shift += width
    return planes


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Turn uint8 [outputs, inputs] into uint8 [outputs, padded inputs * bits / 8]."""
    planes = planes_of(bits, codes.shape[1])
    packed = np.zeros((len(codes), planes[-1].columns.stop), np.uint8)
    for width, shift, columns in planes:
        for place in range(8 // width):
            fields = codes[:, place :: 8 // width] >> shift & 2**width - 1
            packed[:, columns][:, : fields.shape[1]] |= fields << place * width
    return packed


def unpack_codes(packed: np.ndarray, bits: int, inputs: int) -> np.ndarray:
    """Return the uint8 [outputs, inputs] that `pack_codes` was given."""
    codes = np.zeros((len(packed), packed.shape[1] * 8 // bits), np.uint8)
    for width, shift, columns in planes_of(bits, inputs):
        for place in range(8 // width):
            codes[:, place :: 8 // width] |= (packed[:, columns] >> place * width & 2**width - 1) << shift
    return codes[:, :inputs]
