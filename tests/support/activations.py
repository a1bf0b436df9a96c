"""The independent answer for quantised activations. It needs no torch, which the emulated Arm lacks."""

import numpy as np

from llm_engine.backends.cpu.products.dot import dot_for


def rounded_activations(x, isa, matrix, to_integers=np.rint):
    """What the kernels should make of the float32 activations [rows, inputs] for a quantised matrix, in float64."""
    dot, inputs = dot_for(isa, matrix.format), x.shape[1]
    if dot.operand == np.float32:
        return x.astype(np.float64)
    order = np.arange(inputs) if matrix.order is None else matrix.order
    groups = np.pad(x[:, order], [(0, 0), (0, -inputs % 32)]).reshape(len(x), -1, 32)
    largest = np.abs(groups).max(axis=-1, keepdims=True)
    if dot.bounds_pairs:
        largest = np.maximum(largest, np.abs(groups[..., ::2] + groups[..., 1::2]).max(axis=-1, keepdims=True))
    return to_8_bits(groups, largest, to_integers).reshape(len(x), -1)[:, np.argsort(order)]


def to_8_bits(values, largest, to_integers):
    limit = np.float32(127)
    return to_integers(values * (limit / np.maximum(largest, 1e-30))).astype(np.float64) * largest / limit
