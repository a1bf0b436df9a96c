"""Interleave pages over the NUMA nodes that this process runs on, so that its threads use the bandwidth of them all.

Threads are not pinned and any of them may take any task, so no page has a best node. Linux narrows each set of nodes
to those that have memory and that the cpuset allows.
"""

import ctypes
import logging
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

NODES = Path("/sys/devices/system/node")
MPOL_DEFAULT, MPOL_INTERLEAVE = 0, 3
# The C library has no functions for these calls, and libnuma need not be installed.
SYSTEM_CALLS = {
    "x86_64": {"mbind": 237, "set_mempolicy": 238, "get_mempolicy": 239},
    "aarch64": {"mbind": 235, "get_mempolicy": 236, "set_mempolicy": 237},
}.get(platform.machine())

logger = logging.getLogger("clusterctl.numa")


def interleave(mapping: mmap.mmap) -> None:
    """Interleave the pages of an anonymous mapping, whichever thread comes to touch them."""
    if nodes := _nodes_to_interleave():
        start = ctypes.byref(ctypes.c_char.from_buffer(mapping))
        _system_call("mbind", start, len(mapping), MPOL_INTERLEAVE, *_node_mask(nodes), 0)


@contextmanager
def interleaving() -> Iterator[None]:
    """Interleave the pages that this thread brings in meanwhile. A file's pages follow no policy but the thread's."""
    nodes = _nodes_to_interleave()
    is_set = bool(nodes) and _system_call("set_mempolicy", MPOL_INTERLEAVE, *_node_mask(nodes))
    try:
        yield
    finally:
        if is_set:
            _system_call("set_mempolicy", MPOL_DEFAULT, 0, 0)


def _nodes_to_interleave() -> set[int]:
    """Return the nodes of this thread's CPUs, or none if there is only one or the thread has a policy already."""
    if not (SYSTEM_CALLS and NODES.is_dir()):
        return set()
    cpus = {f"cpu{cpu}" for cpu in os.sched_getaffinity(0)}
    nodes = {int(path.parent.name.removeprefix("node")) for path in NODES.glob("node*/cpu*") if path.name in cpus}
    policy = ctypes.c_int()
    if len(nodes) > 1 and _system_call("get_mempolicy", ctypes.byref(policy), 0, 0, 0, 0):
        return nodes if policy.value == MPOL_DEFAULT else set()
    return set()


def _node_mask(nodes: set[int]) -> tuple[bytes, int]:
    """Return a bit for each node, in whole words, and the count of bits plus one, as Linux takes it."""
    words = max(nodes) // 64 + 1
    return sum(1 << node for node in nodes).to_bytes(8 * words, "little"), 64 * words + 1


def _system_call(name: str, *arguments: object) -> bool:
    """Tell whether the call succeeded. A container may forbid it."""
    assert SYSTEM_CALLS
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in (SYSTEM_CALLS[name], *arguments)]
    failed = ctypes.CDLL(None, use_errno=True).syscall(*words)
    if failed:
        _warn_once(os.strerror(ctypes.get_errno()))
    return not failed


@cache
def _warn_once(reason: str) -> None:
    logger.warning(
        "cannot interleave memory over the NUMA nodes (%s), which may slow decoding; "
        "keep to the CPUs of one node, or give a container the capability SYS_NICE",
        reason,
    )
