"""The workers on one GPU keep one copy of the weights between them, which outlives any one of them.

They meet at an abstract Unix socket that is named for the GPU and the weights. The first to bind it fills the memory.
Each later worker is sent the memory and the listening socket itself, and then answers on that socket too. So both last
for exactly as long as some worker does, and nothing is left to clean up.
"""

import errno
import logging
import os
import selectors
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from hashlib import sha256
from typing import TypeVar

import torch
from torch import Tensor

from llm_engine.backends.torch.cuda_memory import CudaMemory
from llm_engine.backends.torch.linear import TorchMatrix
from llm_engine.config import EngineConfig

logger = logging.getLogger("clusterctl.engine")
Matrix = TypeVar("Matrix", bound=TorchMatrix)

_ALIGNMENT = 512  # Torch aligns its own tensors so.
_PADDING_BYTES = 8 << 20
_COMPARED = 64 << 20  # Comparing bytes borrows as many again, so this many are compared at a time.
_MEETING_TRIES, _RETRY_S = 100, 0.05
_CREDENTIALS = struct.Struct("3i")  # process, user, group


class WeightStore:
    """A model passes each weight that it has loaded through `place`, and uses the result. This store shares none."""

    def place(self, tensor: Tensor) -> Tensor:
        return tensor

    def place_matrix(self, matrix: Matrix) -> Matrix:
        return replace(matrix, **{name: self.place(t) for name, t in vars(matrix).items() if isinstance(t, Tensor)})

    def finish(self) -> None:
        """Say that every weight has been placed."""

    def close(self) -> None:
        """Let go of all but the tensors that are still in use."""


class SharedWeights(WeightStore):
    """Every worker places the same tensors in the same order, so each finds them at the same offsets."""

    def __init__(self, memory: CudaMemory, key: str) -> None:
        """Wait for a worker that is filling the memory, if there is one. Raise OSError if it cannot be shared."""
        self._memory, self._offset, self._private_bytes = memory, 0, 0
        self._thread: threading.Thread | None = None
        address = "\0clusterctl-weights-" + sha256(f"{os.getuid()} {memory.name} {key}".encode()).hexdigest()[:32]
        with ExitStack() as resources:
            listener, descriptor = _meet(address)
            self._listener, self.is_first = resources.enter_context(listener), descriptor is None
            self._descriptor = memory.create() if descriptor is None else descriptor
            resources.callback(os.close, self._descriptor)
            self._bytes = memory.map(self._descriptor)
            self._stop, self._stopped = map(resources.enter_context, socket.socketpair())
            self._resources = resources.pop_all()

    def place(self, tensor: Tensor) -> Tensor:
        """Return the shared copy of the tensor, or the tensor itself if the memory does not hold the same bytes."""
        start, end = self._offset, self._offset + tensor.nbytes
        self._offset = -(-end // _ALIGNMENT) * _ALIGNMENT
        own, shared = tensor.reshape(-1).view(torch.uint8), self._bytes[start:end]
        if self.is_first and len(shared) == len(own):
            shared.copy_(own)
        elif len(shared) != len(own) or not all(map(torch.equal, shared.split(_COMPARED), own.split(_COMPARED))):
            self._private_bytes += tensor.nbytes
            return tensor
        return shared.view(tensor.dtype).view(tensor.shape)

    def finish(self) -> None:
        """Make the weights read-only, and start to pass them to the workers that ask."""
        try:
            self._memory.seal(self._bytes)
        except OSError as error:
            logger.warning("The shared weights stay writable: %s", error)
        if self._private_bytes:
            logger.warning("%.1f MiB of the weights differ from the GPU's shared copy", self._private_bytes / 2**20)
        self._thread = threading.Thread(target=self._serve, name="shared-weights", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._thread:
            self._stop.close()
            self._thread.join()
        self._resources.close()

    def _serve(self) -> None:
        self._listener.setblocking(False)  # Another worker may take the connection first.
        with selectors.DefaultSelector() as selector:
            for each in (self._listener, self._stopped):
                selector.register(each, selectors.EVENT_READ)
            while all(key.fileobj is self._listener for key, _ in selector.select()):
                with suppress(OSError), self._listener.accept()[0] as peer:
                    _check_user(peer)
                    socket.send_fds(peer, [b"."], [self._listener.fileno(), self._descriptor])


@contextmanager
def loading_weights(config: EngineConfig) -> Iterator[WeightStore]:
    """Yield the store in which to place a model's weights. If the load fails, a worker that waits for it takes over."""
    store = _open_store(config)
    try:
        yield store
        store.finish()
    except BaseException:
        store.close()
        raise


def _open_store(config: EngineConfig) -> WeightStore:
    """Return the GPU's shared copy if the config asks for one, unless the driver refuses."""
    if config.share_weights:
        try:
            key = f"{config.weights_id} {config.fingerprint} {config.weight_bytes}"
            return SharedWeights(CudaMemory(config.weight_bytes + _PADDING_BYTES), key)
        except (OSError, RuntimeError) as error:
            logger.warning("This worker holds its own copy of the weights, since it cannot share one: %s", error)
    return WeightStore()


def _meet(address: str) -> tuple[socket.socket, int | None]:
    """Return the listening socket, and the memory's descriptor unless this process is the first."""
    for _ in range(_MEETING_TRIES):
        with socket.socket(socket.AF_UNIX) as own:
            try:
                own.bind(address)
                own.listen()
                return own.dup(), None
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            with suppress(ConnectionError):  # Those who held the address have died, or do not listen yet.
                own.connect(address)
                _check_user(own)
                if descriptors := socket.recv_fds(own, 1, 2)[1]:
                    for each in descriptors:
                        os.set_inheritable(each, False)
                    return socket.socket(fileno=descriptors[0]), descriptors[1]
        time.sleep(_RETRY_S)
    raise OSError("the process that holds its socket does not answer")


def _check_user(peer: socket.socket) -> None:
    """Any user can reach an abstract socket, so both sides check who the other is."""
    _, user, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user != os.getuid():
        raise PermissionError("its socket belongs to another user")
