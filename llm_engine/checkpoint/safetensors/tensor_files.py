"""Open files of tensors: safetensors files, and those that `torch.save` wrote, which are read alike."""

import pickle
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from zipfile import is_zipfile

from safetensors import SafetensorError, safe_open

from llm_engine.checkpoint.safetensors.tensor_names import usual_names
from llm_engine.disk_cache import cached_value
from llm_engine.spec.errors import StartError

if TYPE_CHECKING:
    from torch import Tensor

_DTYPE_NAMES = {  # torch's names, and those of safetensors
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "int64": "I64",
    "int32": "I32",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}
_Headers = dict[str, tuple[str, list[int]]]


class TensorFiles:
    """Reads all of a checkpoint's files as one, and knows each tensor by its usual name."""

    def __init__(self, paths: list[Path], framework: Literal["numpy", "pt"], tied: bool, headless: bool) -> None:
        self.paths, files = paths, [open_tensor_file(path, framework) for path in paths]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)
        self.names = usual_names(self._files, tied, headless)

    def get_slice(self, name: str) -> Any:
        return self._files[self.names[name]].get_slice(self.names[name])

    def get_tensor(self, name: str) -> Any:
        return self._files[self.names[name]].get_tensor(self.names[name])


def open_tensor_file(path: Path, framework: Literal["numpy", "pt"]) -> Any:
    """Return what `safe_open` returns, or a `TorchFile` for any other suffix. Raise `StartError` if it is damaged."""
    try:
        with path.open("rb") as file:
            if file.read(24) == b"version https://git-lfs.":
                raise StartError(f"{path} is damaged or cut short: it is a pointer of Git LFS; run `git lfs pull`")
        return safe_open(path, framework) if path.suffix == ".safetensors" else TorchFile(path, framework)
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from error


def map_tensors(path: Path) -> dict[str, "Tensor"]:
    """Return all the tensors of a file, and leave nothing in the disk cache."""
    file = open_tensor_file(path, "pt")
    if isinstance(file, TorchFile):
        return file.tensors
    return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)


class TorchFile:
    """Has the methods of `safe_open`. Its headers come from the disk cache, so they need no torch."""

    def __init__(self, path: Path, framework: Literal["numpy", "pt"]) -> None:
        self._path, self._framework, self._stat = path, framework, path.stat()

    @cached_property
    def headers(self) -> _Headers:
        key = [str(self._path.resolve()), self._stat.st_size, self._stat.st_mtime_ns, self._stat.st_ctime_ns]
        return cached_value("torch-files", key, _Headers, self._read_headers)

    def keys(self) -> list[str]:
        return sorted(self.headers)

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self, name)

    def get_tensor(self, name: str) -> Any:
        tensor = self.tensors[name]
        return tensor.numpy() if self._framework == "numpy" else tensor

    def _read_headers(self) -> _Headers:
        dtypes = {name: str(each.dtype).removeprefix("torch.") for name, each in self.tensors.items()}
        return {name: (_DTYPE_NAMES.get(kind, kind), list(self.tensors[name].shape)) for name, kind in dtypes.items()}

    @cached_property
    def tensors(self) -> dict[str, "Tensor"]:
        import torch

        try:
            # `weights_only` refuses a pickle that would run code. Only the zip format can be mapped.
            content = torch.load(self._path, "cpu", weights_only=True, mmap=is_zipfile(self._path))
        except pickle.UnpicklingError as error:
            raise StartError(
                f"{self._path} is damaged, or holds more than tensors, and its code is never run; "
                "use the model's safetensors checkpoint"
            ) from error
        except Exception as error:  # A damaged pickle fails in many ways.
            raise _damaged(self._path, error) from error
        if not isinstance(content, Mapping):
            raise StartError(f"{self._path} holds no tensors by name; save the model with save_pretrained")
        return {name: each.detach() for name, each in content.items() if isinstance(each, torch.Tensor)}


class _Slice:
    def __init__(self, file: TorchFile, name: str) -> None:
        self._file, self._name = file, name

    def get_dtype(self) -> str:
        return self._file.headers[self._name][0]

    def get_shape(self) -> list[int]:
        return self._file.headers[self._name][1]

    def __getitem__(self, index: Any) -> Any:
        return self._file.get_tensor(self._name)[index]


def _damaged(path: Path, error: Exception) -> StartError:
    cause = " ".join(str(error).split())[:200]
    return StartError(f"{path} is damaged or cut short ({cause}); delete it and download it again")
