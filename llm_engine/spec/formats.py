"""A few parameters describe every quantised weight format. Readers produce them, and kernels are generated for them."""

from dataclasses import dataclass
from typing import Literal

DType = Literal["float32", "bfloat16", "float16"]
DTYPE_BYTES: dict[DType, int] = {"float32": 4, "bfloat16": 2, "float16": 2}
GROUP = 32
"""Activations are quantised in groups of this many inputs, and weights are packed in the same groups."""

LEVEL_TABLES = {
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "fp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),  # twice the values of e2m1, to be integers
    "iq1_s": (-7, 1, 9, 0),  # -1, 0 and 1, each plus an eighth, in eighths
    "iq1_m": (-7, 1, 9, 0, 7, -1, -9, 0),
    "iq2": (8, 25, 43, 0, -8, -25, -43, 0),
    "iq3_xxs": (2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31),  # half of llama.cpp's values
    "iq3_s": (1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15),
}
"""With these kinds of level, a code of up to 4 bits is an index into a table."""
Levels = Literal["linear", "fp8", "iq4", "fp4", "iq1_s", "iq1_m", "iq2", "iq3_xxs", "iq3_s"]


@dataclass(frozen=True)
class WeightFormat:
    """A weight is `scale * level + offset`, where the level follows from its code of `bits` bits.

    Along a row, each `block` of inputs has a floating-point scale, and perhaps an offset. Each `sub_block` may
    multiply them by small integers of its own, as llama.cpp's K formats do. A zero point is such a multiplier of an
    offset that is minus the scale.
    """

    bits: int  # 2, 3, 4, 5, 6 or 8
    block: int | None  # a multiple of GROUP; None for the whole row
    zero: int = 0  # a linear level is the code minus this
    levels: Levels = "linear"  # fp8 reads the code as e4m3; see also LEVEL_TABLES
    scale_dtype: DType | Literal["e8m0"] = "float16"  # of scales and offsets; e8m0 is a float32's exponent alone
    offsets: bool = False
    sub_block: int | None = None  # 16 or 32; None for the whole block
    scale_multipliers: bool = False  # signed bytes
    offset_multipliers: bool = False  # unsigned bytes
    nibble_multipliers: bool = False  # both multipliers are from 0 to 15, and so share a byte
    permuted: bool = False  # the columns lie in an order of their own, as with GPTQ's `desc_act`
    fp8_multipliers: bool = False  # the scale's multipliers are not integers, but e4m3 numbers without a sign

    def block_inputs(self, inputs: int) -> int:
        """Return the length of a block in a row of `inputs` weights. The row's last block may be shorter."""
        return self.block or -(-inputs // GROUP) * GROUP

    @property
    def block_header_bytes(self) -> int:
        return (1 if self.scale_dtype == "e8m0" else DTYPE_BYTES[self.scale_dtype]) * (1 + self.offsets)

    @property
    def multiplier_bytes(self) -> int:
        return 1 if self.nibble_multipliers else self.scale_multipliers + self.offset_multipliers

    def row_bytes(self, inputs: int) -> int:
        """Return what one output's weights take in memory. A row is padded to whole groups."""
        padded, block = -(-inputs // GROUP) * GROUP, self.block_inputs(inputs)
        blocks, sub_blocks = -(-padded // block), -(-padded // (self.sub_block or block))
        return padded * self.bits // 8 + blocks * self.block_header_bytes + sub_blocks * self.multiplier_bytes
