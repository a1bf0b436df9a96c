"""Some checkpoints stack all the experts of a layer in one tensor. This module lists it as one tensor for each expert.

The names are those of checkpoints that keep their experts apart, such as `mlp.experts.3.up_proj.weight`.
"""

import re
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from llm_engine.checkpoint.tensors import TensorHeader

if TYPE_CHECKING:
    from torch import Tensor

MAX_EXPERTS = 4096
"""A layer may have this many experts, which is several times what any published model has."""

_FUSED = re.compile(r"(.*)\.experts\.(gate_up|up|down)_proj(|_bias|_blocks|_scales|_scale_inv)")
_GRANITE_NAMES = {"input_linear.weight": "experts.gate_up_proj", "output_linear.weight": "experts.down_proj"}
_PARTS = {"": "weight", "_bias": "bias", "_blocks": "blocks", "_scales": "scales", "_scale_inv": "weight_scale_inv"}


class ExpertView(NamedTuple):
    """A view is these `rows` of one expert's part of the stored tensor `source`."""

    source: str
    expert: int
    transposed: bool  # The part is stored as [inputs, outputs].
    rows: slice

    def read(self, file: Any) -> "Tensor":
        """Return the view's values from the open safetensors file that holds its source."""
        return self.cut(file.get_slice(self.source))

    def cut(self, source: Any) -> "Tensor":
        """Return the view's values from its source, which is a tensor or a slice of a file."""
        part = source[self.expert]
        return (part.T if self.transposed else part)[self.rows]


def split_fused_experts(
    tensors: dict[str, TensorHeader], model_type: object, hidden_size: int | None = None
) -> dict[str, ExpertView]:
    """Replace each fused tensor among `tensors` by those of its experts, and return where these lie.

    `hidden_size` is needed only if `tensors` may lack the routers.
    """
    views, stored = {}, dict(tensors)
    for source, header in stored.items():
        fused = _FUSED.fullmatch(_usual_name(source))
        if fused and len(header.shape) > 1 and all(header.shape) and header.shape[0] <= MAX_EXPERTS:
            del tensors[source]
            module, kind, suffix = fused.groups()
            transposed = _is_transposed(fused, stored, model_type, hidden_size)
            outputs, *rest = header.shape[:0:-1] if transposed else header.shape[1:]
            projections = _projections(kind, outputs, alternate=model_type == "gpt_oss")
            for expert, (projection, rows) in product(range(header.shape[0]), projections.items()):
                name = f"{module}.experts.{expert}.{projection}_proj.{_PARTS[suffix]}"
                tensors[name] = header._replace(shape=(len(range(outputs)[rows]), *rest))
                views[name] = ExpertView(source, expert, transposed, rows)
    return views


def _usual_name(name: str) -> str:
    for published, usual in _GRANITE_NAMES.items():
        name = name.replace(f".block_sparse_moe.{published}", f".block_sparse_moe.{usual}")
    return name


def _is_transposed(
    fused: re.Match[str], tensors: dict[str, TensorHeader], model_type: object, hidden_size: int | None
) -> bool:
    """gpt-oss transposes its floats. Qwen3-VL is published so, with its scales, but Transformers takes either form."""
    module, kind, suffix = fused.groups()
    if model_type not in ("qwen3_vl_moe", "qwen3_vl_moe_text"):
        return model_type == "gpt_oss" and not suffix
    weight, router = tensors.get(f"{module}.experts.{kind}_proj"), tensors.get(f"{module}.gate.weight")
    if router and router.shape:
        hidden_size = router.shape[-1]
    if not (weight and hidden_size and len(weight.shape) == 3):
        return False
    return weight.shape[1 if kind == "down" else 2] != hidden_size


def _projections(kind: str, outputs: int, alternate: bool) -> dict[str, slice]:
    """Return the rows of each projection. Unless gates and ups `alternate`, all the gates come first."""
    if kind != "gate_up":
        return {kind: slice(None)}
    if alternate:
        return {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    return {"gate": slice(-(-outputs // 2)), "up": slice(outputs // 2, None)}  # A lone row is a scale for both.
