"""These formats cover every parameter of a `WeightFormat`, and `random_matrix` fills one."""

import numpy as np

from llm_engine.checkpoint.quantization.quantized import NVFP4, QuantizedMatrix, levels_of
from llm_engine.spec.formats import WeightFormat

BOTH = {"offsets": True, "scale_multipliers": True, "offset_multipliers": True}
FORMATS = {
    "Q8_0": WeightFormat(8, 32, zero=128),
    "Q4_0": WeightFormat(4, 32, zero=8),
    "Q5_1": WeightFormat(5, 32, offsets=True),
    "Q2_K": WeightFormat(2, 256, sub_block=16, nibble_multipliers=True, **BOTH),
    "Q3_K": WeightFormat(3, 256, zero=4, sub_block=16, scale_multipliers=True),
    "Q4_K": WeightFormat(4, 256, sub_block=32, **BOTH),
    "Q6_K": WeightFormat(6, 256, zero=32, sub_block=16, scale_multipliers=True),
    "IQ4_XS": WeightFormat(4, 256, levels="iq4", sub_block=32, scale_multipliers=True),
    "MXFP4": WeightFormat(4, 32, levels="fp4", scale_dtype="e8m0"),
    "NVFP4": NVFP4,
    "IQ1_S": WeightFormat(2, 256, levels="iq1_s", scale_dtype="float32", sub_block=32, scale_multipliers=True),
    "IQ2_XS": WeightFormat(3, 256, levels="iq2", scale_dtype="float32", sub_block=16, scale_multipliers=True),
    "W8A8": WeightFormat(8, None, zero=128, scale_dtype="bfloat16"),
    "GPTQ": WeightFormat(4, 128, offsets=True, offset_multipliers=True, permuted=True),
    "FP8": WeightFormat(8, 128, levels="fp8", scale_dtype="float32"),
}
ROWS, INPUTS, OUTPUTS = 19, 341, 37  # none fills a tile, a group, a block or a panel


def random_matrix(weight_format, seed=0, outputs=OUTPUTS, inputs=INPUTS):
    random, block = np.random.default_rng(seed), weight_format.block_inputs(inputs)
    blocks, sub_blocks = ((outputs, -(-inputs // size)) for size in (block, weight_format.sub_block or block))
    lowest, highest = (0, 16) if weight_format.nibble_multipliers else (-128, 256)
    if weight_format.fp8_multipliers:
        lowest, highest = 0, 127
    scales, offsets = (random.integers(-127, 128, (2, *blocks)) / 2**14).astype(np.float32)  # exact in any type
    if weight_format.scale_dtype == "e8m0":
        scales = np.ldexp(np.float32(1), random.integers(-12, -4, blocks))
    return QuantizedMatrix(
        weight_format,
        random.integers(2**weight_format.bits, size=(outputs, inputs), dtype=np.uint8),
        scales,
        offsets if weight_format.offsets else None,
        random.integers(lowest, min(highest, 128), sub_blocks, np.int8) if weight_format.scale_multipliers else None,
        random.integers(0, highest, sub_blocks, np.uint8) if weight_format.offset_multipliers else None,
        random.permutation(inputs).astype(np.int32) if weight_format.permuted else None,
    )


def _from_e4m3(codes):
    """These FP8 numbers have a sign, four bits of exponent with a bias of 7, and three bits of fraction."""
    exponent, fraction = codes >> 3 & 15, codes & 7
    sizes = np.where(exponent, np.ldexp(1 + fraction / 8, exponent.astype(int) - 7), fraction / 8 / 2**6)
    return np.where(codes >> 7, -sizes, sizes).astype(np.float32)


def dequantize(matrix):
    """Return the weights of a `QuantizedMatrix` as float32 [outputs, inputs]."""
    inputs = matrix.codes.shape[1]
    block = matrix.format.block_inputs(inputs)

    def per_input(values, multipliers):
        spread = np.repeat(values, block, axis=1)[:, :inputs]
        if multipliers is None:
            return spread
        return spread * np.repeat(multipliers, matrix.format.sub_block or block, axis=1)[:, :inputs]

    multipliers = matrix.scale_multipliers
    if matrix.format.fp8_multipliers:
        multipliers = _from_e4m3(multipliers)
    weights = levels_of(matrix.format)[matrix.codes] * per_input(matrix.scales, multipliers)
    if matrix.offsets is not None:
        weights += per_input(matrix.offsets, matrix.offset_multipliers)
    return weights if matrix.order is None else weights[:, np.argsort(matrix.order)]
