"""Compute the gated activation of an MLP."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm_engine.layers.parts import Activation

_BLOCK = 1024


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    """Return `activation(gate) * up`, [tokens, columns], of a contiguous [tokens, gate's columns + up's columns]."""
    tokens, columns = len(gate_up), gate_up.shape[1] // 2
    out = torch.empty(tokens, columns, dtype=gate_up.dtype, device=gate_up.device)
    _gated_activation[tokens, triton.cdiv(columns, _BLOCK)](gate_up, out, columns, activation == "gelu_tanh", _BLOCK)
    return out


@triton.jit
def _gated_activation(
    gate_up: tl.tensor, out: tl.tensor, COLUMNS: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < COLUMNS
    gate = tl.load(gate_up + token * 2 * COLUMNS + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (token * 2 + 1) * COLUMNS + columns, inside, 0.0).to(tl.float32)
    logit = gate
    if GELU:
        # GELU's (1 + tanh(z)) / 2 is sigmoid(2 z), where z is sqrt(2 / pi) (x + 0.044715 x^3).
        logit = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    tl.store(out + token * COLUMNS + columns, gate / (1 + tl.exp(-logit)) * up, inside)
