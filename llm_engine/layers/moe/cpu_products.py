"""The experts of a layer run the kernels of any linear layer, each on its own weights and its own run of slots."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array, scratch
from llm_engine.backends.cpu.codegen.flow import declare_tasks, when
from llm_engine.backends.cpu.codegen.jit import ArrayType, Call
from llm_engine.backends.cpu.codegen.values import Value
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.products.linear import LEAST_BLOCK_TILES, apply_gate, linear, panel_outputs
from llm_engine.backends.cpu.products.linear_layers import LinearLayers
from llm_engine.backends.cpu.products.lora import SHARED_ROWS, shrink_in_order
from llm_engine.backends.cpu.products.quantized import quantize_rows, quantized_linear
from llm_engine.backends.cpu.products.tile import row_tiles
from llm_engine.layers.moe.cpu_routing import EXPERT, FIRST_SLOT, SLOTS
from llm_engine.layers.parts import Linear

_KERNELS = {
    kernel.__name__: kernel for kernel in (linear, quantized_linear, quantize_rows, apply_gate, shrink_in_order)
}
_WEIGHTS = ("panels", "bias", "order", "entries")
"""These arguments of a kernel differ from expert to expert. Its other arrays have a row for each slot."""


def multiply_experts(
    linears: LinearLayers,
    layers: Sequence[Linear],
    groups: np.ndarray,
    group_count: np.ndarray,
    source: np.ndarray,
    out: np.ndarray,
) -> Iterator[Call]:
    """Yield the kernels that apply `layers[e]` to the slots of each expert e. Experts of one format share them."""
    alike: dict[object, dict[int, list[partial[Call]]]] = defaultdict(dict)
    for expert, layer in enumerate(layers):
        kernels = list(linears.unbound(layer, group_count, source, out))
        alike[tuple(map(_signature, kernels))][expert] = kernels
    for members in alike.values():
        for same in zip(*members.values(), strict=True):
            addresses = np.zeros((len(layers), 1 + len(_WEIGHTS)), np.int64)
            for expert, each in zip(members, same, strict=True):
                weights = map(each.keywords.get, _WEIGHTS)
                addresses[expert] = 1, *(0 if array is None else array.ctypes.data for array in weights)
            name = same[0].args[0].__name__
            yield Call(for_each_expert, groups=groups, addresses=addresses, name=name, **same[0].keywords)


def _signature(kernel: partial[Call]) -> object:
    return kernel.args, *(ArrayType.of(x) if isinstance(x, np.ndarray) else x for x in kernel.keywords.values())


def for_each_expert(
    isa: Instructions, task: Value, rows: Array, groups: Array, addresses: Array, name: str, **arguments: Any
) -> None:
    """Run the kernel `name` for each of `rows` groups. A task of a product is one panel for all its expert's tokens.

    An expert's row of `addresses` says whether this call is for it, and then where each of its weights begins.
    """
    if "panels" in arguments:
        tasks = arguments["out"].shape[1] // panel_outputs(isa, arguments["activation"])
        # The kernel takes so many rows as one block, for which its tasks are just the panels.
        max_rows = LEAST_BLOCK_TILES * (isa.linear_tile.rows if name == "linear" else isa.integer_tile_rows)
    else:
        tasks, max_rows = 1, 64 * SHARED_ROWS if name == shrink_in_order.__name__ else 1
    declare_tasks(task, rows.load() * tasks)
    expert, first_slot, slots = (groups[task // tasks, word].load() for word in (EXPERT, FIRST_SLOT, SLOTS))
    own_rows = scratch(np.int32, 1)
    with when(addresses[expert, 0].load() > 0), row_tiles(slots, max_rows) as (_, first, height):

        def own(argument: str, array: Array) -> Array:
            if argument in _WEIGHTS:
                return array.at_address(addresses[expert, 1 + _WEIGHTS.index(argument)].load())
            return array.rows_from(first_slot + first)

        own_rows.store(height)
        moved: dict[str, Any] = {k: own(k, each) if isinstance(each, Array) else each for k, each in arguments.items()}
        _KERNELS[name](isa, task % tasks, rows=own_rows, **moved)
