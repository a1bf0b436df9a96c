"""Read the header of one GGUF file, and trust none of the sizes and counts in it."""

import struct
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from llm_engine.checkpoint.gguf.blocks import BLOCK_TYPES
from llm_engine.checkpoint.tensors import FLOAT_DTYPES
from llm_engine.spec.errors import StartError

# Each limit is several times what the largest published models need.
MAX_HEADER_BYTES = 64 << 20
_MAX_ENTRIES = 8192  # of settings, and of tensors
_MAX_ARRAY_LENGTH = 1 << 21
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}


class HeaderCutShort(StartError):
    """The file ends inside its header."""


class TensorInfo(NamedTuple):
    """A tensor that lies in the bytes of its file from `start` to `end`."""

    type: str  # as GGUF names it: "Q4_K"
    shape: tuple[int, ...]  # in torch's order
    start: int
    end: int


@dataclass(frozen=True)
class Header:
    """The model's settings and vocabulary, and the list of the file's tensors."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(path: Path, name: str, file_bytes: int | None = None) -> Header:
    """Read and check the header of the file that messages call `name`.

    With `file_bytes`, the size of the whole file, `path` need hold only its beginning.
    """
    try:
        _check_signature(path, name)
        reader = _HeaderReader(path)
        header = Header({key: _value(field) for key, field in reader.fields.items()}, _tensors(reader, name))
        file_bytes = path.stat().st_size if file_bytes is None else file_bytes
    except OSError as error:
        raise StartError(f"cannot read {name} ({error.strerror}); check the file and its permissions") from error
    except (EOFError, struct.error) as error:
        raise HeaderCutShort(f"{name} is damaged or cut short: it ends in its header; download it again") from error
    except (ValueError, KeyError) as error:
        detail = "".join(char if char.isprintable() else "?" for char in str(error)[:200])
        raise StartError(f"{name} has a damaged header ({detail}); download it again") from error
    if (end := max((tensor.end for tensor in header.tensors.values()), default=0)) > file_bytes:
        raise StartError(
            f"{name} is damaged or cut short: it has {file_bytes:,} bytes, but its header describes {end:,}; "
            "download it again"
        )
    return header


class _HeaderReader(GGUFReader):
    """The package's reader, with limits on its counts. It reads 150,000 tokens and merges in 0.2 s instead of 8 s."""

    tensor_fields: list[ReaderField]

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        self._check_end(offset + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        content = self.data.data
        start = orig_offs + 12  # after the type and the count
        item_type, count = struct.unpack_from("<IQ", content, orig_offs)
        _check_count(count, _MAX_ARRAY_LENGTH, "items in one list")
        if item_type in self.gguf_scalar_to_np:
            items = self._get(start, self.gguf_scalar_to_np[item_type], count)
            return 12 + items.nbytes, [items], [0], [GGUFValueType.ARRAY]
        if item_type != GGUFValueType.STRING:
            raise ValueError(f"it has a list of the unknown type {item_type}")
        strings = []
        for _ in range(count):
            end = start + 8 + struct.unpack_from("<Q", content, start)[0]
            self._check_end(end)
            strings.append(str(content[start + 8 : end], "utf-8"))
            start = end
        return start - orig_offs, [np.array(strings, object)], [0], [GGUFValueType.ARRAY]

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _check_count(count, _MAX_ENTRIES, "settings"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _check_count(count, _MAX_ENTRIES, "tensors"))

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.tensor_fields = fields  # their data may not be here yet

    def _check_end(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"it claims to be longer than {MAX_HEADER_BYTES >> 20} MiB")
        if end > len(self.data):
            raise EOFError


def _check_signature(path: Path, name: str) -> None:
    with path.open("rb") as file:
        start = file.read(8)
    if start == b"version ":
        raise StartError(f"{name} is a Git LFS pointer, not the model; run `git lfs pull`")
    if not b"GGUF".startswith(start[:4]):
        raise StartError(f"{name} is not a GGUF file; give one, or a folder with config.json and safetensors files")
    if (version := struct.unpack("<4xI", start)[0]) not in (2, 3):
        kind = f"version {version}" if version & 0xFFFF else "big-endian"
        raise StartError(f"{name} is a {kind} GGUF file, which is not supported; use a little-endian one of version 3")


def _check_count(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"it claims {count:,} {what}")
    return int(count)


def _value(field: ReaderField) -> Any:
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))  # the shortest decimal is the number that the original config had
    return field.contents()


def _tensors(reader: _HeaderReader, name: str) -> dict[str, TensorInfo]:
    tensors = {}
    previous_end = 0
    for field in sorted(reader.tensor_fields, key=lambda field: field.parts[-1][0]):
        dimensions, (type_number,), (offset,) = field.parts[3:]
        if field.name in tensors or not 1 <= len(dimensions) <= 4:
            raise ValueError(f"the tensor {field.name} is listed twice or has no valid shape")
        type_name = _TYPE_NAMES.get(int(type_number), f"number {type_number}")
        if type_name not in BLOCK_TYPES and type_name not in FLOAT_DTYPES:
            raise StartError(
                f"{name} has weights of the type {type_name}, which is not supported; "
                f"use a file of {', '.join([*FLOAT_DTYPES, *BLOCK_TYPES])}"
            )
        shape = tuple(reversed(dimensions.tolist()))
        start = int(reader.data_offset) + int(offset)
        block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
        if shape[-1] % block or not all(shape):
            raise ValueError(f"the tensor {field.name} has the shape {list(shape)}, which {type_name} cannot store")
        if start < previous_end or int(offset) % int(reader.alignment):
            raise ValueError(f"the tensor {field.name} overlaps another or is not aligned")
        previous_end = start + prod(shape) // block * block_bytes
        tensors[field.name] = TensorInfo(type_name, shape, start, previous_end)
    return tensors
