"""The operations that take the place of torch's own in a tower. On a CPU, each is spread over threads in pieces."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedModel

from llm_engine.vision.threads import spread

BLOCK_ROWS = 256
_ATTENTION = "clusterctl_vision"
_BLOCK_SCORES = 2**17  # So many stay in a core's cache between the two products of attention.
_SIZE_STEP = 32  # oneDNN compiles, and keeps, a kernel for each shape. So sizes are rounded up to multiples of this.


def replace_operations(tower: nn.Module) -> None:
    """Make a tower take these operations. It then has memory in proportion to its patches, and ignores masks."""
    for module in tower.modules():
        if isinstance(module, PreTrainedModel):
            module.config._attn_implementation = _ATTENTION
        if isinstance(module, nn.Linear):
            module.forward = partial(_by_rows, partial(_product, weight=module.weight, bias=module.bias))
        elif isinstance(module, nn.Conv2d | nn.Conv3d):
            module.forward = partial(_embed_patches, weight=module.weight, bias=module.bias)
        elif type(module).__name__.endswith(("MLP", "Norm")):
            module.forward = partial(_by_rows, module.forward)


def _by_rows(compute: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of each row alone to [..., inputs]."""
    if x.is_cuda or x[..., 0].numel() <= BLOCK_ROWS:
        return compute(x)
    rows = x.reshape(-1, x.shape[-1])
    is_narrow = x.ndim > 3  # the heads of attention, of which a token has several
    blocks = spread(compute, rows.split(BLOCK_ROWS * x.shape[-2] if is_narrow else BLOCK_ROWS))
    return torch.cat(blocks).view(*x.shape[:-1], -1)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply through oneDNN. Torch's own float32 product is MKL's, which has a third of its speed on AMD."""
    if x.is_cuda or not torch.backends.mkldnn.is_available():
        return functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    result = torch.ops.mkldnn._linear_pointwise(_padded(rows), weight, bias, "none", [], "")
    return result[: len(rows)].view(*x.shape[:-1], -1)


def _padded(rows: Tensor) -> Tensor:
    spare = -len(rows) % _SIZE_STEP
    return functional.pad(rows, (0, 0, 0, spare)) if spare else rows.contiguous()


def _embed_patches(pixels: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a convolution whose stride is its kernel's size as a product. `pixels` is [batch, channels, ...]."""
    for axis, size in enumerate(weight.shape[2:], 2):
        pixels = pixels.unfold(axis, size, size)
    axes = weight.ndim - 2
    patches = pixels.movedim(1, 1 + axes).flatten(1 + axes).to(weight.dtype)  # [batch, *grid, inputs]
    embedded = _by_rows(partial(_product, weight=weight.flatten(1), bias=bias), patches.flatten(0, -2))
    return embedded.view(*patches.shape[:-1], -1).movedim(-1, 1)


def _attend(
    module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Let every patch see every other. It takes [1, heads, patches, head_dim], and gives [1, patches, heads, ...]."""
    heads, patches, head_dim = queries.shape[1:]
    group = heads // keys.shape[1]
    if queries.is_cuda:
        keys, values = (each.repeat_interleave(group, dim=1) for each in (keys, values))
        return functional.scaled_dot_product_attention(queries, keys, values, scale=scaling).transpose(1, 2), None
    output = queries.new_empty(1, patches, heads, head_dim)
    spare = -patches % _SIZE_STEP
    hide_padding = functional.pad(torch.zeros(patches), (0, spare), value=-torch.inf) if spare else None
    block_rows = max(2, _BLOCK_SCORES // patches // _SIZE_STEP) * _SIZE_STEP
    piece_rows = 8 * block_rows

    def attend(piece: tuple[int, int]) -> None:
        head, first = piece
        own_keys = _padded(keys[0, head // group].float()) * scaling  # Scores are too coarse in 16 bits.
        own_values = _padded(values[0, head // group].float()).T.contiguous()
        for start in range(first, min(first + piece_rows, patches), block_rows):
            rows = slice(start, start + block_rows)
            scores = _product(queries[0, head, rows].float(), own_keys, hide_padding)
            output[0, rows, head] = _product(torch.softmax(scores, -1, out=scores), own_values)

    spread(attend, list(product(range(heads), range(0, patches, piece_rows))))
    return output, None


AttentionInterface.register(_ATTENTION, _attend)
