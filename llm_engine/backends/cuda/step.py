"""What a layer's kernels on a GPU may use in one step."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from llm_engine.backends.cuda.flash_attention import FlashAttention
from llm_engine.backends.cuda.kernels.experts import ExpertGroups
from llm_engine.backends.cuda.step_buffer import StepInputs
from llm_engine.backends.cuda.triton_attention import TritonAttention
from llm_engine.backends.torch.step import TorchStep
from llm_engine.cache.layout import KVLayout
from llm_engine.layers.parts import Linear

GpuAttention = TritonAttention | FlashAttention


@dataclass(frozen=True, kw_only=True)
class CudaStep(TorchStep):
    """Its `linear` is one fused product, its `residual` only the embedding, and it has no `cos_sin`."""

    layout: KVLayout
    inputs: StepInputs
    attention: GpuAttention
    frequencies: list[Tensor]  # of each rotary
    # Given one of an operation's `expert_stacks`, its input, the groups and the number of choices, it returns a row
    # for each choice. It is None if the experts must run one by one.
    grouped_linear: Callable[[tuple[Linear, ...], Tensor, ExpertGroups, int], Tensor] | None
