"""The experts of a layer run the kernels of any linear layer, each on its own weights and its own run of slots."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES, Array, scratch
from llm_engine.backends.cpu.codegen.flow import declare_tasks, loop, spans, when
from llm_engine.backends.cpu.codegen.jit import ArrayType, Call
from llm_engine.backends.cpu.codegen.values import Value
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.products.activations import Rounding, quantize_row, quantize_rows
from llm_engine.backends.cpu.products.linear import apply_gate, least_block_rows, linear, panel_outputs
from llm_engine.backends.cpu.products.linear_layers import LinearLayers
from llm_engine.backends.cpu.products.lora import SHARED_ROWS, shrink_in_order
from llm_engine.backends.cpu.products.quantized import quantized_linear
from llm_engine.backends.cpu.products.tile import row_tiles
from llm_engine.backends.cpu.rows import scatter_rows, task_rows
from llm_engine.layers.moe.cpu_routing import EXPERT, FIRST_SLOT, SLOTS
from llm_engine.layers.parts import Linear
from llm_engine.spec.formats import GROUP

_KERNELS = {
    kernel.__name__: kernel for kernel in (linear, quantized_linear, quantize_rows, apply_gate, shrink_in_order)
}
_WEIGHTS = ("panels", "bias", "order", "entries")
"""These arguments of a kernel differ from expert to expert. Its other arrays have a row for each slot."""
_Stage = dict[int, partial[Call]]
"""One kernel, with the arguments of each expert that runs it."""


def multiply_experts(
    linears: LinearLayers,
    layers: Sequence[Linear],
    groups: np.ndarray,
    group_count: np.ndarray,
    source: np.ndarray,
    out: np.ndarray,
) -> Iterator[Call]:
    """Yield the kernels that apply `layers[e]` to the slots of each expert e. Experts of one format share them."""
    for stage in _stages(linears, layers, group_count, source, out):
        yield _bind(stage, groups, len(layers))


def scatter_and_multiply(
    linears: LinearLayers,
    layers: Sequence[Linear],
    groups: np.ndarray,
    group_count: np.ndarray,
    source: np.ndarray,
    out: np.ndarray,
    scatter: Callable[..., Call],
) -> Iterator[Call]:
    """Yield the same kernels, after one that fills `source`. `scatter` binds a kernel to the tokens and their slots.

    If all the experts would quantise their inputs alike, each token is quantised once, and the result is scattered.
    """
    stages = _stages(linears, layers, group_count, source, out)
    first = next(iter(stages[0].values()))
    kernels = [next(iter(stage.values())).args[0] for stage in stages]
    if kernels == [quantize_rows, quantized_linear] and first.keywords["order"] is None:
        options = ("activations", "summaries", "rounding")
        yield scatter(quantize_and_scatter, **{name: first.keywords[name] for name in options})
        del stages[0]
    else:
        yield scatter(scatter_rows, out=source, size=layers[0].inputs)
    for stage in stages:
        yield _bind(stage, groups, len(layers))


def _stages(
    linears: LinearLayers, layers: Sequence[Linear], group_count: np.ndarray, source: np.ndarray, out: np.ndarray
) -> list[_Stage]:
    alike: dict[object, dict[int, list[partial[Call]]]] = defaultdict(dict)
    for expert, layer in enumerate(layers):
        kernels = list(linears.unbound(layer, group_count, source, out))
        alike[tuple(map(_signature, kernels))][expert] = kernels
    return [
        dict(zip(members, same, strict=True))
        for members in alike.values()
        for same in zip(*members.values(), strict=True)
    ]


def _bind(stage: _Stage, groups: np.ndarray, experts: int) -> Call:
    addresses = np.zeros((experts, 1 + len(_WEIGHTS)), np.int64)
    for expert, each in stage.items():
        weights = map(each.keywords.get, _WEIGHTS)
        addresses[expert] = 1, *(0 if array is None else array.ctypes.data for array in weights)
    first = next(iter(stage.values()))
    return Call(for_each_expert, groups=groups, addresses=addresses, name=first.args[0].__name__, **first.keywords)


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
        max_rows = least_block_rows(isa)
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


def quantize_and_scatter(
    isa: Instructions,
    task: Value,
    rows: Array,
    slots: Array,
    source: Array,
    activations: Array,
    summaries: Array,
    rounding: Rounding,
) -> None:
    """Quantise each row of `source` into the first of its `slots`, and copy the result to the others."""
    with task_rows(task, rows) as row:
        first = slots[row, 0].load()
        quantize_row(isa, source[row], None, activations[first], summaries[first], rounding)
        with loop(1, slots.shape[1]) as rank:
            slot = slots[row, rank].load()
            for array, size in ((activations, rounding.groups * GROUP), (summaries, rounding.summary_words)):
                for start, width in spans(size, LINE_BYTES // array.dtype.itemsize):
                    array[slot, start].store_bits(array[first, start].load_bits(width))
