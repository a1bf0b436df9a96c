"""The operations that take the place of torch's own in a tower. On a CPU, each is spread over threads in pieces."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedModel
from transformers.activations import GELUTanh

from llm_engine.backends.cpu.host import Instructions, host_arithmetic, host_instruction_sets, instructions_for
from llm_engine.backends.cpu.tower_kernels import attend_to_all, gelu_in_place
from llm_engine.spec.formats import DType
from llm_engine.vision.threads import spread

_BLOCK_ROWS = 256
_ATTENTION = "clusterctl_vision"
_BLOCK_QUERIES = 1024
_ROW_STEP = 32  # oneDNN compiles, and keeps, a kernel for each shape. So rows are rounded up to multiples of this.


def replace_operations(tower: nn.Module, device: str) -> None:
    """Make a tower take these operations. It then has memory in proportion to its patches, and ignores masks."""
    for module in tower.modules():
        if isinstance(module, PreTrainedModel):
            module.config._attn_implementation = _ATTENTION
        if isinstance(module, nn.Linear):
            module.forward = partial(_by_rows, partial(_product, weight=module.weight, bias=module.bias))
        elif isinstance(module, nn.Conv2d | nn.Conv3d):
            module.forward = partial(_embed_patches, weight=module.weight, bias=module.bias)
        elif isinstance(module, GELUTanh) and device == "cpu":
            module.forward = _gelu
        elif type(module).__name__.endswith(("MLP", "Norm")):
            module.forward = partial(_by_rows, module.forward)


def _by_rows(compute: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of each row alone to [..., inputs]."""
    if x.is_cuda or x[..., 0].numel() <= _BLOCK_ROWS:
        return compute(x)
    rows = x.reshape(-1, x.shape[-1])
    is_narrow = x.ndim > 3  # the heads of attention, of which a token has several
    blocks = spread(compute, rows.split(_BLOCK_ROWS * x.shape[-2] if is_narrow else _BLOCK_ROWS))
    return torch.cat(blocks).view(*x.shape[:-1], -1)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply through oneDNN. Torch's own float32 product is MKL's, which has a third of its speed on AMD."""
    if x.is_cuda or not torch.backends.mkldnn.is_available():
        return functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    spare = -len(rows) % _ROW_STEP
    padded = functional.pad(rows, (0, 0, 0, spare)) if spare else rows.contiguous()
    result = torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")
    return result[: len(rows)].view(*x.shape[:-1], -1)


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
    own_queries, own_keys, own_values, own_output = (_as_array(each[0]) for each in (queries, keys, values, output))
    isa = _instructions(queries.dtype)

    def attend(piece: tuple[int, int]) -> None:
        head, first = piece
        rows, kv_head = slice(first, first + _BLOCK_QUERIES), head // group
        own_output[rows, head] = attend_to_all(
            isa, own_queries[head, rows], own_keys[kv_head], own_values[kv_head], scaling
        )

    spread(attend, list(product(range(heads), range(0, patches, _BLOCK_QUERIES))))
    return output, None


def _gelu(x: Tensor) -> Tensor:
    """Overwrite the result of a product, which nothing else reads."""
    x = x.contiguous()
    gelu_in_place(_instructions(x.dtype), _as_array(x.view(-1, x.shape[-1])))
    return x


def _as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


@cache
def _instructions(dtype: torch.dtype) -> Instructions:
    name: DType = "bfloat16" if dtype == torch.bfloat16 else "float32"
    # A tower's fingerprint has the host's features and no instruction set, so its kernels use all of them.
    return instructions_for(host_arithmetic(name, name, instruction_set=host_instruction_sets()[0]))


AttentionInterface.register(_ATTENTION, _attend)
