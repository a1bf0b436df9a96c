"""Give GPU memory that several processes can map, through the CUDA driver's virtual memory calls.

The driver frees such memory when its last file descriptor and mapping are gone. The memory of torch's own CUDA IPC
belongs to the process that allocated it instead, so every other worker would depend on that one.
"""

import ctypes
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

_PINNED = _FILE_DESCRIPTOR = _DEVICE = _READ = 1
_READ_WRITE = 3
_OUT_OF_MEMORY = 2
_NO_FLAGS = c_uint64(0)


class _Properties(ctypes.Structure):
    """The driver's `CUmemAllocationProp`."""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", c_int * 2),
        ("windows_metadata", c_void_p),
        ("flags", c_uint64),
    )


class CudaMemory:
    """Memory of a given size on the current GPU, which passes between processes as a file descriptor."""

    def __init__(self, size_bytes: int) -> None:
        torch.cuda.synchronize()  # The driver's calls need the context that this makes current.
        self._driver, self._index = ctypes.CDLL("libcuda.so.1"), torch.cuda.current_device()
        self._properties = _Properties(_PINNED, _FILE_DESCRIPTOR, (_DEVICE, self._index))
        grain = c_size_t()
        self._call("cuMemGetAllocationGranularity", byref(grain), byref(self._properties), 0)
        self._size = c_size_t(-(-size_bytes // grain.value) * grain.value)
        self.name = str(torch.cuda.get_device_properties(self._index).uuid)  # the same in every process

    def create(self) -> int:
        """Allocate the memory, and return its descriptor."""
        handle, descriptor = c_uint64(), c_int()
        self._call("cuMemCreate", byref(handle), self._size, byref(self._properties), _NO_FLAGS)
        try:
            self._call("cuMemExportToShareableHandle", byref(descriptor), handle, _FILE_DESCRIPTOR, _NO_FLAGS)
        finally:
            self._call("cuMemRelease", handle)
        return descriptor.value

    def map(self, descriptor: int) -> Tensor:
        """Return the memory as a tensor of bytes."""
        handle, address = c_uint64(), c_uint64()
        self._call("cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), _FILE_DESCRIPTOR)
        try:
            self._call("cuMemAddressReserve", byref(address), self._size, c_size_t(0), c_uint64(0), _NO_FLAGS)
            self._call("cuMemMap", address, self._size, c_size_t(0), handle, _NO_FLAGS)
        finally:
            self._call("cuMemRelease", handle)
        mapping = _Mapping(address.value, self._size.value)
        weakref.finalize(mapping, self._unmap, address).atexit = False
        self._set_access(address, _READ_WRITE)
        return torch.as_tensor(mapping, device=f"cuda:{self._index}")

    def seal(self, mapped: Tensor) -> None:
        """Wait for all writes to the mapping, forbid any more, and free the memory that they came from."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._set_access(c_uint64(mapped.data_ptr()), _READ)

    def _set_access(self, address: c_uint64, flags: int) -> None:
        self._call("cuMemSetAccess", address, self._size, (c_int * 3)(_DEVICE, self._index, flags), c_size_t(1))

    def _unmap(self, address: c_uint64) -> None:
        torch.cuda.synchronize()
        self._call("cuMemUnmap", address, self._size)
        self._call("cuMemAddressFree", address, self._size)

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else OSError
            raise kind(f"{function} failed with CUDA error {status}")


class _Mapping:
    """Torch makes a tensor of this object without a copy, and keeps it for as long as any view of that tensor."""

    def __init__(self, address: int, size_bytes: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }
