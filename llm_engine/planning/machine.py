"""Find the memory and the GPUs that this host can give to workers."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from llm_engine.spec.control_groups import memory_limits
from llm_engine.spec.errors import StartError

_GPU_DEVICES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # the second under WSL
_GPU_QUERY_TIMEOUT_S = 180
_GPU_QUERY = """
import ctypes, json, torch
from torch import cuda
def shares_memory(n):  # CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(value := ctypes.c_int()), 103, n)
    return bool(value)
print(json.dumps([
    [cuda.get_device_name(n), cuda.get_device_capability(n)[0], *cuda.mem_get_info(n), shares_memory(n)]
    for n in range(cuda.device_count() if cuda.is_available() else 0)
]))
"""


class Gpu(NamedTuple):
    name: str
    generation: int  # the major compute capability: 8 for Ampere
    free_bytes: int
    total_bytes: int
    shares_memory: bool = False  # Its driver lets processes pass memory to each other.
    id: str = "0"  # as CUDA_VISIBLE_DEVICES, and so Ray, names it


def has_gpu_driver() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(path.exists() for path in _GPU_DEVICES)


def find_gpus() -> list[Gpu]:
    """List the GPUs that torch can use. Another process asks, since asking holds memory on each GPU until it exits."""
    if not has_gpu_driver():
        return []
    command = [sys.executable, "-P", "-c", _GPU_QUERY]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_GPU_QUERY_TIMEOUT_S)
    except subprocess.SubprocessError as error:
        raise StartError("torch cannot query the GPUs; check nvidia-smi, or pass --device cpu") from error
    found = json.loads(answer.stdout.splitlines()[-1])
    ids = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(found))))).split(",")
    return [Gpu(*fields)._replace(id=gpu_id) for fields, gpu_id in zip(found, ids, strict=False)]


def free_memory_bytes() -> int:
    """Return the memory that new processes can take without swapping or passing a container's limit."""
    return min([psutil.virtual_memory().available, *(limit.free_bytes for limit in memory_limits())])


def total_memory_bytes() -> int:
    """Return the size of the machine's memory, or a container's limit."""
    return min([psutil.virtual_memory().total, *(limit.total_bytes for limit in memory_limits())])
