"""The gated delta rule in plain torch. It takes a block of tokens at a time, so cuts change its rounding."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.torch.state import StateTensors
from llm_engine.backends.torch.state_math import convolve, scan_blocks
from llm_engine.backends.torch.step import TorchStep
from llm_engine.layers.gated_delta.spec import UNIT_EPS, GatedDelta, Stride


def run(layer: GatedDelta, step: TorchStep, x: Tensor) -> Tensor:
    assert step.states
    projected = step.linear(layer.projection, x).float()
    read = step.states.advance(layer.layer, projected, partial(_recur, layer, step))  # [tokens, value heads, value_dim]
    gate = _by_key_head(layer, projected, layer.columns.gate, layer.shape.value_channels).reshape(read.shape)
    return step.linear(layer.out, (step.norm(read, layer.norm) * functional.silu(gate)).flatten(1))


def _recur(
    layer: GatedDelta, step: TorchStep, state: StateTensors, projected: Tensor, kept: int
) -> tuple[Tensor, StateTensors]:
    shape, columns = layer.shape, layer.columns
    sizes = (columns.query, shape.key_dim), (columns.key, shape.key_dim), (columns.value, shape.value_channels)
    new_inputs = torch.cat([_by_key_head(layer, projected, stride, size) for stride, size in sizes], -1)
    taps = step.vector(layer.conv).view(-1, shape.conv_size)[torch.tensor(layer.conv_order)]
    # [sequences, key heads, tokens, channels]
    mixed, last_inputs = convolve(state["inputs"].flatten(1, 2), new_inputs.transpose(1, 2), taps, kept)
    read, matrices = scan_blocks(_delta_rule, state["matrices"], _terms(layer, step, projected, mixed), kept)
    return read, {"inputs": last_inputs, "matrices": matrices}


def _terms(layer: GatedDelta, step: TorchStep, projected: Tensor, mixed: Tensor) -> tuple[Tensor, ...]:
    """Return the queries, keys, values, logs of the decay and betas, each [sequences, value heads, tokens, ...]."""
    shape, members = layer.shape, layer.shape.values_per_key
    query, key, value = functional.silu(mixed).tensor_split([shape.key_dim, 2 * shape.key_dim], -1)
    query = (_unit_length(query) * shape.key_dim**-0.5).repeat_interleave(members, 1)
    key = _unit_length(key).repeat_interleave(members, 1)
    value = value.unflatten(-1, (members, -1)).transpose(2, 3).flatten(1, 2)
    beta = _by_key_head(layer, projected, layer.columns.beta, members).flatten(2)
    time_step = _by_key_head(layer, projected, layer.columns.decay, members).flatten(2)
    log_decay = -step.vector(layer.log_rate).exp() * functional.softplus(time_step + step.vector(layer.decay_bias))
    return query, key, value, log_decay.mT, beta.sigmoid().mT


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()


def _by_key_head(layer: GatedDelta, projected: Tensor, stride: Stride, size: int) -> Tensor:
    """Return each key head's `size` columns of one of the projection's results, [..., key heads, size]."""
    return projected[..., stride.start :].unfold(-1, size, stride.step)[..., : layer.key_heads, :]


def _delta_rule(
    matrices: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Return what a block of tokens reads, and the matrices after it.

    Each token's change depends linearly on those before it, so one triangular solve gives them all.
    """
    total = log_decay.cumsum(-1)[..., None]
    since_start = total.exp()
    between = (total - total.mT).tril().exp().tril()  # [i, j]: the decay from j to i
    errors = beta[..., None] * (value - since_start * (key @ matrices))
    overlaps = beta[..., None] * (key @ key.mT) * between
    changes = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    read = since_start * (query @ matrices) + (query @ key.mT * between) @ changes
    return read, since_start[..., -1:, :] * matrices + (key * between[..., -1:, :].mT).mT @ changes
