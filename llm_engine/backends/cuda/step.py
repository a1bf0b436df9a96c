"""What a layer's kernels on a GPU may use in one step."""

from dataclasses import dataclass

from torch import Tensor

from llm_engine.backends.cuda.flash_attention import FlashAttention
from llm_engine.backends.cuda.step_buffer import StepInputs
from llm_engine.backends.cuda.triton_attention import TritonAttention
from llm_engine.backends.torch.step import TorchStep
from llm_engine.cache.layout import KVLayout

GpuAttention = TritonAttention | FlashAttention


@dataclass(frozen=True, kw_only=True)
class CudaStep(TorchStep):
    """Its `linear` is one fused product, its `residual` only the embedding, and it has no `cos_sin`."""

    layout: KVLayout
    inputs: StepInputs
    attention: GpuAttention
    frequencies: list[Tensor]  # of each rotary
