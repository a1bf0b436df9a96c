"""Round float weights to a `WeightFormat`, and search the scales that lose the least.

The KV fingerprint names only the recipe, so every host must find the same codes. Each step here is therefore one IEEE
operation on each element, a minimum or a maximum; sums are spelled out, and no BLAS is called.
"""

import numpy as np

from llm_engine.checkpoint.quantization.quantized import QuantizedMatrix
from llm_engine.spec.formats import GROUP, WeightFormat

_SMALLEST_SCALE = np.float32(2**-100)  # so that a row of zeros divides by no zero
_NEIGHBOURS = [0, -1, 1]  # the search adds each of these to the multipliers that just span a group's values
_WIDER_SCALES = [0, 1, 2, 3]  # with 8 bits, to clip a value costs more than a finer step gains
_SAMPLED_ROWS = 256
_LARGEST_RATIO = 8  # so that one dead column cannot decide the scale of its group


def sampled_rows(outputs: int) -> list[int]:
    """List evenly spaced rows of a matrix, from which `column_importance` judges its columns."""
    return [outputs * each // _SAMPLED_ROWS for each in range(_SAMPLED_ROWS)]


def column_importance(sample: np.ndarray, either_way: bool) -> np.ndarray:
    """Estimate the mean square of each input from float32 [sampled rows, inputs] of a matrix that reads it.

    Training leaves small weights where inputs are large. An output layer can also have large ones there, so
    `either_way` counts a column that is unusual in either direction.
    """
    sizes = np.maximum(_sum_of_rows(np.abs(sample)), _SMALLEST_SCALE)
    median = np.sort(sizes)[len(sizes) // 2]
    ratios = median / sizes.clip(median / _LARGEST_RATIO, median * _LARGEST_RATIO)
    return np.square(np.square(np.maximum(ratios, 1 / ratios) if either_way else ratios))


def quantize_rows(weights: np.ndarray, importance: np.ndarray, weight_format: WeightFormat) -> QuantizedMatrix:
    """Round float32 [outputs, inputs] so that the squared errors, weighed by `importance`, [inputs], are small.

    Each row is rounded by itself. The format has a multiplier for each group of inputs, and bfloat16 scales.
    """
    outputs, inputs = weights.shape
    zero = weight_format.zero
    top = 2**weight_format.bits - 1
    padding = -inputs % GROUP
    values = _by_group(np.pad(weights, ((0, 0), (0, padding))) if padding else weights)  # [GROUP, groups]
    costs = np.tile(_by_group(np.pad(importance, (0, padding))[None]), outputs)
    low, high = np.minimum(values.min(0), 0), np.maximum(values.max(0), 0)
    largest = 15 if weight_format.nibble_multipliers else 127
    groups_per_block = weight_format.block_inputs(inputs) // GROUP

    def two_levels(wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the number that each block's multipliers multiply: for each block, and again for each group."""
        by_row = wanted.reshape(outputs, -1)
        most = np.maximum.reduceat(by_row, np.arange(0, by_row.shape[1], groups_per_block), axis=1)
        unit = _to_bfloat16(np.maximum(most / np.float32(largest), _SMALLEST_SCALE))
        return unit, np.repeat(unit, groups_per_block, axis=1)[:, : by_row.shape[1]].ravel()

    if weight_format.offsets:
        step = np.maximum((high - low) / top, high / (top - zero))
        offsets, offset_unit = two_levels(-low - step * zero)
        scale_tries, offset_tries = _NEIGHBOURS, _NEIGHBOURS
    else:
        step = np.maximum(-low / zero, high / (top - zero))
        offsets, offset_unit = None, np.ones_like(step)
        scale_tries, offset_tries = _WIDER_SCALES, [0]
    scales, scale_unit = two_levels(step)

    least_error = np.full_like(step, np.inf)
    best_scale, best_offset = np.ones_like(step), np.zeros_like(step)
    scaled, exact, rounded = (np.empty_like(values) for _ in range(3))
    for scale_try in scale_tries:
        scale_multiplier = np.clip(np.rint(step / scale_unit) + scale_try, 1, largest)
        scale = scale_unit * scale_multiplier
        np.multiply(values, 1 / scale, out=scaled)
        centred = np.rint((scale * (top / 2 - zero) - (low + high) / 2) / offset_unit)
        for offset_try in offset_tries:
            offset_multiplier = np.clip(centred + offset_try, 0, largest if weight_format.offsets else 0)
            np.add(scaled, offset_unit * offset_multiplier / scale, out=exact)
            np.rint(exact, out=rounded).clip(-zero, top - zero, out=rounded)
            exact -= rounded
            exact *= exact
            exact *= costs
            error = _sum_of_rows(exact) * scale * scale
            better = error < least_error
            least_error = np.minimum(error, least_error)
            best_scale = np.where(better, scale_multiplier, best_scale)
            best_offset = np.where(better, offset_multiplier, best_offset)

    levels = np.rint((values + offset_unit * best_offset) / (scale_unit * best_scale))
    codes = (levels + zero).clip(0, top).astype(np.uint8).T.reshape(outputs, -1)[:, :inputs]
    scale_multipliers = best_scale.astype(np.int8).reshape(outputs, -1)
    if offsets is None:
        return QuantizedMatrix(weight_format, codes, scales, scale_multipliers=scale_multipliers)
    offset_multipliers = best_offset.astype(np.uint8).reshape(outputs, -1)
    return QuantizedMatrix(weight_format, codes, scales, -offsets, scale_multipliers, offset_multipliers)


def _by_group(rows: np.ndarray) -> np.ndarray:
    """Return [GROUP, groups], so that NumPy's inner loops run across the groups, which are many."""
    return np.ascontiguousarray(rows.reshape(-1, GROUP).T)


def _sum_of_rows(terms: np.ndarray) -> np.ndarray:
    """Add the rows, whose number is a power of two, in a fixed order. It overwrites them."""
    while half := len(terms) // 2:
        terms = np.add(terms[:half], terms[half:], out=terms[:half])
    return terms[0]


def _to_bfloat16(values: np.ndarray) -> np.ndarray:
    """Round positive float32 values up to the next that bfloat16 holds."""
    return ((values.view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)
