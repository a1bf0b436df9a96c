from dataclasses import astuple

import numpy as np
import pytest
import torch

from llm_engine.backends.torch import linear as torch_linear
from llm_engine.checkpoint.quantization.bit_planes import pack_codes, unpack_codes
from llm_engine.checkpoint.quantization.quantized import QuantizedMatrix
from llm_engine.spec.formats import WeightFormat
from tests.support.weight_formats import dequantize

TWO_LEVELS = {"offsets": True, "scale_multipliers": True, "offset_multipliers": True}
FORMATS = [
    WeightFormat(2, 256, sub_block=16, nibble_multipliers=True, **TWO_LEVELS),
    WeightFormat(3, 256, zero=4, sub_block=16, scale_multipliers=True),
    WeightFormat(4, 32, levels="iq4"),
    WeightFormat(4, 128, offsets=True, offset_multipliers=True, permuted=True),
    WeightFormat(5, None, sub_block=32, scale_dtype="bfloat16", **TWO_LEVELS),
    WeightFormat(6, 64, zero=32),
    WeightFormat(8, None, levels="fp8", scale_dtype="float32"),
]
OUTPUTS = 7


def random_matrix(stored, inputs):
    rng, block = np.random.default_rng(0), stored.block_inputs(inputs)
    blocks, sub_blocks = ((OUTPUTS, -(-inputs // span)) for span in (block, stored.sub_block or block))
    least, most = (0, 16) if stored.nibble_multipliers else (-128, 128)
    return QuantizedMatrix(
        stored,
        rng.integers(0, 2**stored.bits, (OUTPUTS, inputs), np.uint8),
        rng.integers(-99, 99, blocks).astype(np.float32) / 1024,
        rng.integers(-99, 99, blocks).astype(np.float32) / 64 if stored.offsets else None,
        rng.integers(least, most, sub_blocks, np.int8) if stored.scale_multipliers else None,
        rng.integers(0, most - least, sub_blocks, np.uint8) if stored.offset_multipliers else None,
        rng.permutation(inputs).astype(np.int32) if stored.permuted else None,
    )


@pytest.mark.parametrize("inputs", [320, 75])
@pytest.mark.parametrize("stored", FORMATS, ids=lambda stored: f"{stored.bits}-{stored.levels}")
def test_a_packed_matrix_multiplies_like_its_values(stored, inputs, monkeypatch):
    monkeypatch.setattr(torch_linear, "_EXPANDED_WEIGHTS", 3 * inputs)
    matrix = random_matrix(stored, inputs)
    packed, values = torch_linear.load_matrix(matrix, torch.device("cpu"), torch.float32), dequantize(matrix)
    np.testing.assert_array_equal(packed.rows(torch.tensor([6, 0, 6])), values[[6, 0, 6]])
    np.testing.assert_array_equal(packed.multiply(torch.eye(inputs)), values.T)
    assert packed.multiply(torch.zeros(0, inputs)).shape == (0, OUTPUTS)
    held = [each for each in astuple(packed) if isinstance(each, torch.Tensor) and each.ndim == 2]
    assert sum(each.nbytes for each in held) <= OUTPUTS * stored.row_bytes(inputs)
    np.testing.assert_array_equal(unpack_codes(packed.codes.numpy(), stored.bits, inputs), matrix.codes)


def test_the_planes_of_a_row_lie_as_documented():
    codes = np.zeros((1, 32), np.uint8)
    codes[0, :3] = 0b10_0001, 0b01_0010, 0b11_1111
    assert pack_codes(codes, 6).tolist() == [[0x21, 0x0F, *[0] * 14, 0b11_01_10, *[0] * 7]]
