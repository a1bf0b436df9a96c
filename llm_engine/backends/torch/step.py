"""What a layer in torch may use in one step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.base import AllReduce
from llm_engine.backends.torch.lora import TorchAdapters
from llm_engine.backends.torch.state import StepStates
from llm_engine.layers.graph import Decoder
from llm_engine.layers.operation import Operation
from llm_engine.layers.parts import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Linear, Norm


def _swiglu_oai(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=SWIGLU_LIMIT)
    return gate * (gate * SWIGLU_ALPHA).sigmoid() * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


ACTIVATIONS: dict[Activation, Callable[..., Tensor]] = {  # Each takes the products with a linear layer's parts.
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "relu2": lambda up: up.relu().square(),
    "swiglu_oai": _swiglu_oai,
}


@dataclass(frozen=True, kw_only=True)
class TorchStep:
    decoder: Decoder
    dtype: torch.dtype  # of the weights
    positions: Tensor  # [tokens]
    residual: Tensor  # [tokens, hidden]: the residual stream, which changes in place
    linear: Callable[[Linear, Tensor], Tensor]  # gives the products with the parts side by side, or the gated product
    look_up: Callable[[Linear], Tensor]  # gives each token's row of a table
    attend: Callable[..., Tensor]  # as an attention backend does
    vectors: Mapping[str, Tensor]  # the norms and the parameters, by their names
    all_reduce: AllReduce | None
    states: StepStates | None
    adapters: TorchAdapters
    cos_sin: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # for each rotary: [tokens, 1, frequencies]
    prelude_results: dict[Operation, Tensor] = field(default_factory=dict)

    def vector(self, norm: Norm | None) -> Any:
        """Return the values of a norm or a parameter, or None for one that the layer lacks."""
        return self.vectors[norm.name] if norm else None

    def norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return x
        return functional.rms_norm(x.float(), (norm.size,), self.vectors[norm.name], self.decoder.norm_eps)
