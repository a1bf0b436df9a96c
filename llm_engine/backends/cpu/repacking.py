"""Write new values into packed weights.

Other processes map the packed file, so an array moves into this process's own memory before its first change. Later
changes overwrite it there.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES, NUMPY_TYPES
from llm_engine.backends.cpu.codegen.jit import UncachedCall
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import round_up, zeros
from llm_engine.backends.cpu.products.pack import PackJob, PackSource, pack
from llm_engine.backends.cpu.threads import Program, ThreadTeam
from llm_engine.config import EngineConfig
from llm_engine.layers.parts import Linear, Matrix, Norm
from llm_engine.spec.formats import DTYPE_BYTES, DType

if TYPE_CHECKING:
    from torch import Tensor

_STAGED_BYTES = 256 << 20  # Tensors that the kernel cannot read where they lie are copied, about this much at a time.


class _Place(NamedTuple):
    """Where a part of a linear layer lies in the panels, as `in_panels` arranges them and `PackSource` describes."""

    part: Matrix
    first: int
    column: int
    width: int


class _Jobs:
    """The work for one call of the kernel."""

    def __init__(self) -> None:
        self.jobs: list[PackJob] = []
        self.sources: list[PackSource] = []
        self.tensors: list[Tensor] = []  # They must outlive the call.
        self.tasks = 0

    def add(self, panels: np.ndarray, matrices: list[tuple[_Place, "Tensor"]]) -> None:
        first_source, depth = len(self.sources), matrices[0][1].shape[1]
        for (part, *place), tensor in matrices:
            row_bytes = tensor.stride(0) * tensor.itemsize
            address = tensor.data_ptr() + part.outputs.start * row_bytes
            self.sources.append(PackSource(address, row_bytes, len(part.outputs), *place))
            self.tensors.append(tensor)
        self.jobs.append(PackJob(panels.ctypes.data, depth, self.tasks, first_source, len(self.sources)))
        self.tasks += len(panels)

    def bind(self, isa: Instructions, read: DType, held: DType) -> UncachedCall:
        sizes = np.diff([*(job.first_task for job in self.jobs), self.tasks])
        arrays = {"jobs": np.array(self.jobs), "sources": np.array(self.sources), "count": np.array([self.tasks])}
        task_jobs = np.repeat(np.arange(len(sizes)), sizes)
        # The processor's own rounding to bfloat16 drops subnormal numbers, which torch keeps.
        return UncachedCall(pack, replace(isa, dot=False), task_jobs=task_jobs, **arrays, read=read, held=held)


class WeightWriter:
    """It changes `weights`, which are a whole model's and not quantised. After a move, kernels must be bound anew."""

    def __init__(
        self, isa: Instructions, config: EngineConfig, weights: dict[str, np.ndarray], team: ThreadTeam
    ) -> None:
        self._isa, self._config, self._weights, self._team = isa, config, weights, team
        self.moves = 0
        self._norms = [each for each in config.graph.weights() if isinstance(each, Norm)]
        linears = [each for each in config.graph.weights() if isinstance(each, Linear)]
        self._places = {linear.name: _places(isa, linear) for linear in linears}
        self._dtypes = dict.fromkeys(self._places, config.weight_dtype)
        self._own = _blank_like(weights)

    def write(self, tensors: Mapping[str, "Tensor"]) -> None:
        for norm in self._norms:
            if norm.name in tensors:
                offset = self._config.graph.offset_of(norm)
                np.add(_floats(tensors[norm.name]), offset, out=self._writable(norm.name))
        work: dict[tuple[DType, DType], _Jobs] = defaultdict(_Jobs)  # by the type that is read and that which is held
        staged_bytes = 0
        for name, places in self._places.items():
            self._write_biases(name, places, tensors)
            given = [(place, tensors[place.part.name]) for place in places if place.part.name in tensors]
            if not given:
                continue
            # Weights are held narrower than the arithmetic only while that loses nothing.
            if self._config.layout.dtype == "float32" and {_dtype(each) for _, each in given} != {self._dtypes[name]}:
                self._widen(name)
            panels = self._writable(name, keep_values=len(given) < len(places))
            by_dtype = defaultdict(list)
            for place, tensor in given:
                readable = _readable(tensor, self._dtypes[name])
                staged_bytes += 0 if readable is tensor else readable.nbytes
                by_dtype[_dtype(readable)].append((place, readable))
            for dtype, matrices in by_dtype.items():
                work[dtype, self._dtypes[name]].add(panels, matrices)
            if staged_bytes > _STAGED_BYTES:
                self._run(work)
                staged_bytes = 0
        self._run(work)

    def _run(self, work: dict[tuple[DType, DType], _Jobs]) -> None:
        self._team.run(Program([jobs.bind(self._isa, *dtypes) for dtypes, jobs in work.items()]))
        work.clear()

    def _write_biases(self, name: str, places: list[_Place], tensors: Mapping[str, "Tensor"]) -> None:
        for part, first, column, width in places:
            if (bias := tensors.get(f"{part.name}.bias")) is not None:
                panels, outputs = np.divmod(first + np.arange(len(part.outputs)), width)
                own = self._writable(f"{name}.bias").reshape(-1, self._isa.panel)
                own[panels, column + outputs] = _floats(bias)[part.outputs.start : part.outputs.stop]

    def _writable(self, name: str, keep_values: bool = True) -> np.ndarray:
        """Return an array, which is first moved if it still lies in the file."""
        own = self._own[name]
        if self._weights[name] is not own:
            if keep_values:
                own[...] = self._weights[name]
            self.moves += 1
            self._weights[name] = own
        return own

    def _widen(self, name: str) -> None:
        """Hold a linear layer in float32 from now on."""
        if self._dtypes[name] == "float32":
            return
        narrow, depth = self._weights[name], len(self._places[name][0].part.inputs)
        values = (narrow.astype(np.uint32) << 16).view(np.float32) if narrow.dtype == np.uint16 else narrow
        wide = zeros(NUMPY_TYPES["float32"], len(narrow), depth, self._isa.panel, 1)
        wide[..., 0] = values.transpose(0, 1, 3, 2).reshape(len(narrow), -1, self._isa.panel)[:, :depth]
        self.moves += 1
        self._weights[name] = self._own[name] = wide
        self._dtypes[name] = "float32"


def _places(isa: Instructions, linear: Linear) -> list[_Place]:
    if linear.gated:
        half = isa.panel // 2
        return [_Place(part, 0, index * half, half) for index, part in enumerate(linear.parts)]
    firsts = accumulate((len(part.outputs) for part in linear.parts), initial=0)
    return [_Place(part, first, 0, isa.panel) for part, first in zip(linear.parts, firsts, strict=False)]


def _blank_like(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return zeros that lie one after another as these arrays do in their file, and take no memory until written."""
    *starts, end = accumulate((round_up(array.nbytes, LINE_BYTES) for array in arrays.values()), initial=0)
    memory = zeros(np.uint8, end + LINE_BYTES)
    placed = zip(arrays.items(), starts, strict=True)
    return {name: np.ndarray(array.shape, array.dtype, memory, start) for (name, array), start in placed}


def _dtype(tensor: "Tensor") -> DType:
    return cast(DType, str(tensor.dtype).removeprefix("torch."))


def _floats(tensor: "Tensor") -> np.ndarray:
    return tensor.cpu().float().numpy().reshape(-1)


def _readable(matrix: "Tensor", held: DType) -> "Tensor":
    """Return the matrix itself if the kernel can read it, or else a copy."""
    if matrix.is_cpu and matrix.stride(1) == 1 and _dtype(matrix) in DTYPE_BYTES:
        return matrix
    import torch

    return matrix.to(getattr(torch, held)).contiguous().cpu()
