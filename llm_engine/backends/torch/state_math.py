"""The arithmetic that recurrent layers share in torch: a causal convolution, and a scan over blocks of tokens."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

_BLOCK_TOKENS = 64


def convolve(past_inputs: Tensor, new_inputs: Tensor, taps: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """Return each new token's result, and the past inputs of the token that follows the `kept` ones.

    Inputs and results are [..., tokens, channels]. `taps` is [..., channels, size], with the oldest token's first.
    """
    inputs, size = torch.cat([past_inputs, new_inputs], dim=-2), taps.shape[-1]
    return (inputs.unfold(-2, size, 1) * taps.unsqueeze(-3)).sum(-1), inputs[..., kept : kept + size - 1, :]


def scan_blocks(
    rule: Callable[..., tuple[Tensor, Tensor]], strips: Tensor, terms: tuple[Tensor, ...], kept: int
) -> tuple[Tensor, Tensor]:
    """Return what the tokens read, [sequences, tokens, heads, channels], and the strips after the `kept` tokens.

    `strips` is [sequences, KV heads, heads of each, strips, rows, channels of a strip], and each of the `terms` is
    [sequences, heads, tokens, ...]. `rule(matrices, *terms)` gives what one block reads, and the matrices after it.
    """
    matrices = strips.flatten(1, 2).transpose(2, 3).flatten(3)  # [sequences, heads, rows, channels]
    tokens, strip_size = terms[0].shape[2], strips.shape[-1]
    read = []
    for start, end in pairwise(sorted({*range(0, tokens, _BLOCK_TOKENS), kept, tokens})):
        block, matrices = rule(matrices, *(each[:, :, start:end] for each in terms))
        read.append(block)
        if end == kept:
            strips = matrices.unflatten(3, (-1, strip_size)).transpose(2, 3)
    return torch.cat(read, 2).transpose(1, 2), strips
