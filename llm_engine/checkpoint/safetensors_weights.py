"""This module reads a decoder's tensors from a checkpoint's safetensors files, sharded or not."""

from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open

from llm_engine.checkpoint.files import weight_files
from llm_engine.spec.decoder import Matrix, Norm

if TYPE_CHECKING:
    from torch import Tensor


class SafetensorsWeights:
    """It reads the tensors that a `Decoder` names, and of each matrix only the part that one rank holds."""

    def __init__(self, folder: Path, prefix: str) -> None:
        files = [safe_open(path, framework="pt") for path in weight_files(folder)]
        self._places = {
            "lm_head.weight" if name.endswith("lm_head.weight") else name.removeprefix(prefix): (file, name)
            for file in files
            for name in file.keys()  # noqa: SIM118 (not a dict)
        }

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def norm(self, norm: Norm) -> "Tensor":
        """Return the norm's weight in float32, as the checkpoint has it."""
        return self._read(f"{norm.name}.weight", range(norm.size)).float()

    def matrix(self, matrix: Matrix) -> "Tensor":
        """Return [outputs, inputs] in the checkpoint's own type."""
        return self._read(f"{matrix.name}.weight", matrix.outputs, matrix.inputs)

    def bias(self, matrix: Matrix) -> "Tensor | None":
        """Return [outputs] in float32, or None if this rank adds no bias."""
        name = f"{matrix.name}.bias"
        return self._read(name, matrix.outputs).float() if matrix.adds_bias and name in self else None

    def _read(self, name: str, *ranges: range) -> "Tensor":
        file, full_name = self._places[name]
        return file.get_slice(full_name)[tuple(slice(each.start, each.stop) for each in ranges)].contiguous()
