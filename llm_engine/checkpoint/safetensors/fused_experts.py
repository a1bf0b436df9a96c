"""Some checkpoints stack all the experts of a layer in one tensor. This module lists it as one tensor for each expert.

The names are those of checkpoints that keep their experts apart, such as `mlp.experts.3.up_proj.weight`.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from llm_engine.checkpoint.tensors import TensorHeader

if TYPE_CHECKING:
    from torch import Tensor

MAX_EXPERTS = 4096
"""A layer may have this many experts, which is several times what any published model has."""

_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(|_bias|_blocks|_scales|_scale_inv)")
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


def split_fused_experts(tensors: dict[str, TensorHeader], model_type: object) -> dict[str, ExpertView]:
    """Replace each fused tensor among `tensors` by those of its experts, and return where these lie."""
    views = {}
    for source, header in list(tensors.items()):
        fused = _FUSED.fullmatch(source)
        if fused and len(header.shape) > 1 and all(header.shape) and header.shape[0] <= MAX_EXPERTS:
            del tensors[source]
            for name, shape, view in _split(fused, header.shape, model_type == "gpt_oss"):
                tensors[name], views[name] = header._replace(shape=shape), view
    return views


def _split(
    fused: re.Match[str], shape: tuple[int, ...], gpt_oss: bool
) -> Iterator[tuple[str, tuple[int, ...], ExpertView]]:
    """gpt-oss transposes its floats, and lets gates and ups alternate. Elsewhere all the gates come first."""
    module, kind, suffix = fused.groups()
    transposed = gpt_oss and not suffix
    outputs, *rest = shape[:0:-1] if transposed else shape[1:]
    if kind == "down":
        projections = {"down": slice(None)}
    elif gpt_oss:
        projections = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    else:  # A lone row is a scale that serves both.
        projections = {"gate": slice(-(-outputs // 2)), "up": slice(outputs // 2, None)}
    for expert in range(shape[0]):
        for projection, rows in projections.items():
            name = f"{module}.{expert}.{projection}_proj.{_PARTS[suffix]}"
            yield name, (len(range(outputs)[rows]), *rest), ExpertView(fused.string, expert, transposed, rows)
