"""The disk cache holds what is costly to make: packed weights, compiled kernels, tokenizers and model facts.

Each file ends with a checksum of its name and content. A file that fails it is made again, before anything uses it.
"""

import errno
import fcntl
import json
import logging
import mmap
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
import xxhash
from platformdirs import user_cache_path

from llm_engine.spec.errors import StartError

T = TypeVar("T")
Pieces = Iterable[bytes | memoryview]

FORMAT_VERSION = 2
CHECKSUM_BYTES = 16
_LABEL_ATTRIBUTE = "user.clusterctl.label"

logger = logging.getLogger("clusterctl.cache")


def source_digest(*patterns: str) -> str:
    """Return a hash of the engine's source files that match, for the key of something that they compute."""
    files = [path for pattern in patterns for path in sorted(Path(__file__).parent.glob(pattern))]
    return sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def cache_folder() -> Path:
    """Return the folder of packed weights, compiled kernels and facts about checkpoints. It is safe to delete."""
    return Path(os.environ.get("CLUSTERCTL_CACHE") or user_cache_path("clusterctl"))


def cached_path(name: str) -> Path:
    return cache_folder() / f"{name}.v{FORMAT_VERSION}"


def cached_bytes(name: str, make: Callable[[], Pieces]) -> memoryview:
    """Map the cache's file `name`, read-only. If it is missing or damaged, one process makes it while others wait."""
    path = cached_path(name)
    try:
        content = _map_if_intact(path)
        return _create(path, make) if content is None else content
    except OSError as error:
        remedy = "set CLUSTERCTL_CACHE to a folder that can be written"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "make room, or set CLUSTERCTL_CACHE elsewhere"
        raise StartError(f"cannot write {path}: {error}; {remedy}") from error


def cached_value(topic: str, key: object, kind: type[T], compute: Callable[[], T]) -> T:
    """Return what `compute` gave before for `key`, which must be JSON and cover all that the result depends on."""
    name = sha256(json.dumps([key, repr(msgspec.inspect.type_info(kind))], sort_keys=True).encode()).hexdigest()
    return msgspec.msgpack.decode(
        cached_bytes(f"{topic}/{name}", lambda: [msgspec.msgpack.encode(compute())]), type=kind
    )


def hold_file(name: str) -> BinaryIO:
    """Keep the cache's file `name` from removal until the returned file is closed, or raise FileNotFoundError.

    The lock also binds processes that cannot see this one: those of other users, and of other containers.
    """
    path = cached_path(name)
    while True:
        file = path.open("rb")
        fcntl.flock(file, fcntl.LOCK_SH)
        if _is_open_as(path, file.fileno()):
            return file
        file.close()  # It was removed or replaced before the lock was taken.


def remove_unless_held(path: Path) -> bool:
    """Remove a file of the cache unless a process holds it or is writing it, and tell whether it was removed."""
    with path.open("r+b") as file:  # On NFS, only a writer gets an exclusive lock.
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if is_current := _is_open_as(path, file.fileno()):
            path.unlink()
        return is_current


def write_label(name: str, label: str) -> None:
    """Say for users what the cache's file `name` holds, where its file system can keep that."""
    with suppress(AttributeError, OSError):  # Only Linux has this call.
        os.setxattr(cached_path(name), _LABEL_ATTRIBUTE, label.encode(errors="replace"))


def read_label(path: Path) -> str:
    with suppress(AttributeError, OSError):
        return os.getxattr(path, _LABEL_ATTRIBUTE).decode(errors="replace")
    return ""


def _map_if_intact(path: Path) -> memoryview | None:
    """Reading the whole file also takes its page faults now, and not during the first request."""
    try:
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            with suppress(OSError):  # Pruning goes by the time of access, which many mounts do not keep by themselves.
                os.utime(file.fileno(), ns=(time.time_ns(), os.fstat(file.fileno()).st_mtime_ns))
    except (FileNotFoundError, ValueError):  # an empty file cannot be mapped
        return None
    with suppress(AttributeError, OSError):  # only Linux has huge pages, and not every build of it
        mapping.madvise(mmap.MADV_HUGEPAGE)
    content, checksum = memoryview(mapping)[:-CHECKSUM_BYTES], xxhash.xxh3_128(path.name.encode())
    checksum.update(content)
    return content if checksum.digest() == mapping[-CHECKSUM_BYTES:] else None


def _create(path: Path, make: Callable[[], Pieces]) -> memoryview:
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is fixed so that what a killed process left behind is reused, and does not pile up.
    partial = path.with_suffix(".partial")
    while True:
        with partial.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not _is_open_as(partial, file.fileno()):
                continue  # the process before us has finished or failed with this file
            try:
                if (content := _map_if_intact(path)) is not None:
                    return content
                if path.exists():
                    logger.warning("%s is damaged, so it is made again", path)
                file.truncate(0)
                checksum = xxhash.xxh3_128(path.name.encode())
                for piece in make():
                    file.write(piece)
                    checksum.update(piece)
                file.write(checksum.digest())
                file.flush()
                partial.replace(path)
            finally:
                if _is_open_as(partial, file.fileno()):
                    partial.unlink()
        if (content := _map_if_intact(path)) is None:
            raise OSError("it does not read back as it was written")
        return content


def _is_open_as(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
