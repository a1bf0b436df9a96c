"""Mamba-2 in plain torch. It takes a block of tokens at a time, so cuts change its rounding."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.torch.state import StateTensors
from llm_engine.backends.torch.state_math import convolve, scan_blocks
from llm_engine.backends.torch.step import TorchStep
from llm_engine.layers.mamba2.spec import Mamba2


def run(layer: Mamba2, step: TorchStep, x: Tensor) -> Tensor:
    assert step.states
    gate, projected = step.linear(layer.projection, x).float().tensor_split([len(layer.own_channels)], dim=1)
    read = step.states.advance(layer.layer, projected, partial(_recur, layer, step))  # [tokens, heads, head_dim]
    gated = (read.flatten(1) * functional.silu(gate)).unflatten(1, (len(layer.own_groups), -1))
    mean_squares = gated.square().mean(-1, keepdim=True)
    if step.all_reduce and layer.ranks_per_group > 1:
        step.all_reduce(mean_squares)
    normed = gated * (mean_squares / layer.ranks_per_group + step.decoder.norm_eps).rsqrt()
    return step.linear(layer.out, normed.flatten(1) * step.vector(layer.norm))


def _recur(
    layer: Mamba2, step: TorchStep, state: StateTensors, projected: Tensor, kept: int
) -> tuple[Tensor, StateTensors]:
    section = layer.section
    new_inputs, time_step = projected.tensor_split([layer.conv_channels], dim=-1)
    taps = _by_section(layer, step.vector(layer.taps).view(-1, layer.conv_size).T).mT
    # [sequences, sections, tokens, channels]
    mixed, last_inputs = convolve(state["inputs"].flatten(1, 2), _by_section(layer, new_inputs), taps, kept)
    if layer.conv_bias:
        mixed += _by_section(layer, step.vector(layer.conv_bias)[None])
    x, b, c = functional.silu(mixed).split([section.head_channels, layer.state_size, layer.state_size], dim=-1)

    # These are all [sequences, heads, tokens, ...].
    x = x.unflatten(-1, (section.heads, -1)).transpose(2, 3).flatten(1, 2)
    b, c = (each.repeat_interleave(section.heads, dim=1) for each in (b, c))
    time_step = functional.softplus(time_step + step.vector(layer.step_bias)).clamp(*layer.step_limits).mT
    log_decay = -step.vector(layer.log_rate).exp()[:, None] * time_step

    read, matrices = scan_blocks(_scan, state["matrices"], (x * time_step[..., None], b, c, log_decay), kept)
    read += step.vector(layer.skip)[:, None] * x.transpose(1, 2)
    return read, {"inputs": last_inputs, "matrices": matrices}


def _by_section(layer: Mamba2, rows: Tensor) -> Tensor:
    """Turn [..., rows, the convolution's channels] into [..., sections, rows, the x, B and C of a section]."""
    x, *b_and_c = rows.split([len(own) for own in layer.conv_rows], dim=-1)
    x = x.unflatten(-1, (layer.own_sections, -1))
    b_and_c = [each.unflatten(-1, (-1, layer.state_size)).expand(*x.shape[:-1], -1) for each in b_and_c]
    return torch.cat([x, *b_and_c], dim=-1).transpose(-2, -3)


def _scan(matrices: Tensor, change: Tensor, b: Tensor, c: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Return what a block of tokens reads, and the matrices after it."""
    since_start = log_decay.cumsum(-1).exp()[..., None]
    # [i, j]: the decay from j to i. A difference of two running totals would lose its digits in a fast head.
    between = log_decay[..., None].expand(*log_decay.shape, log_decay.shape[-1]).tril(-1).cumsum(-2).exp().tril()
    read = since_start * (c @ matrices) + (c @ b.mT * between) @ change
    return read, since_start[..., -1:, :] * matrices + (b * between[..., -1:, :].mT).mT @ change
