"""A follower: a rank other than 0. It steps its shard and copies its KV as the leader says, and decides nothing."""

import asyncio
import logging
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, cast

import numpy as np

from kv_store.buffer import KVBuffer
from kv_store.factory import open_connector
from kv_store.spec import StoreSpec
from llm_engine.backends.base import AdaptableModel, RecurrentModel
from llm_engine.config import EngineConfig
from llm_engine.core.loader import load_shard
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.background import BackgroundTasks
from node_runtime.kv_transfer.copier import KVCopier
from node_runtime.kv_transfer.manager import MAX_THREADS
from node_runtime.tp.link import (
    LOOPBACK,
    Accept,
    ChunksCopied,
    CopyBlock,
    CopyChunks,
    DropAdapters,
    FollowerLink,
    Forward,
    Join,
    ToFollower,
    accept,
    ints,
)

logger = logging.getLogger("clusterctl.worker")

HEARTBEAT_S = 0.25


class Follower:
    """A follower serves one leader, and ends with that leader's link or with its own first error."""

    def __init__(self, config: EngineConfig, stores: Sequence[StoreSpec], cores: CoreShare, secret: str) -> None:
        """`config` is the rank's own, from `shard_config`."""
        self._cores, self._secret, layout = cores, secret, config.layout
        self._model, self._collective = load_shard(config, cores)
        self._connectors = [open_connector(spec) for spec in stores]
        buffers = [KVBuffer(connector, connector.spec.ttl_s) for connector in self._connectors]
        self._copier = KVCopier(buffers, self._model.kv, config.shard.first_kv_head)
        shape = (config.max_num_seqs, len(layout.groups), layout.blocks_for(config.max_model_len))
        self._block_tables = np.zeros(shape, np.int32)
        # One thread steps, in the leader's order; as on the leader, each tier and kind of traffic has its own.
        self._threads: dict[object, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(MAX_THREADS, "kv"))
        self._threads["step"] = ThreadPoolExecutor(1, "rank")
        self._loop, self._ending = asyncio.SelectorEventLoop(), asyncio.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> int:
        """Listen for the leader on a free port of loopback, and return it."""
        listener = socket.create_server((LOOPBACK, 0))
        self._thread = threading.Thread(target=self._run, args=(listener,), name="follower", daemon=True)
        self._thread.start()
        return listener.getsockname()[1]

    def discard(self, runs: Sequence[range]) -> None:
        """Give back the memory of the blocks that the leader has taken out of use."""
        self._model.kv.discard(runs)

    def wait(self) -> None:
        """Block until the follower has ended."""
        if self._thread:
            self._thread.join()

    def close(self) -> None:
        with suppress(RuntimeError):  # the loop has ended by itself
            self._loop.call_soon_threadsafe(self._ending.set)
        self.wait()
        for thread in self._threads.values():
            thread.shutdown(cancel_futures=True)
        for connector in self._connectors:
            connector.close()
        self._collective.close()
        self._model.close()

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        async def on_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with suppress(ConnectionError, asyncio.CancelledError):
                link = await accept(reader, writer, self._secret)
                server.close()
                await self._follow(link)

        server = await asyncio.start_server(on_connection, sock=listener)
        await self._ending.wait()
        server.close()

    async def _follow(self, link: FollowerLink) -> None:
        beating = BackgroundTasks().start("heartbeat", lambda: _beat(link))
        try:
            while True:
                for message in await link.receive():
                    self._handle(message, link)
        finally:
            beating.cancel()
            link.close()
            self._ending.set()

    def _handle(self, message: ToFollower, link: FollowerLink) -> None:
        match message:
            case Join():
                self._on_thread("step", self._collective.join, message.rendezvous)
            case CopyBlock():
                self._on_thread("step", self._model.kv.copy_block, message.source, message.target)
            case Forward():
                self._on_thread("step", self._forward, message)
            case Accept():
                self._on_thread("step", cast(RecurrentModel, self._model).accept, ints(message.counts))
            case DropAdapters():
                self._on_thread("step", cast(AdaptableModel, self._model).drop_adapters, message.ids)
            case CopyChunks():
                self._on_thread((message.tier, message.traffic), self._copy_chunks, message, link)

    def _on_thread(self, thread: object, work: Callable[..., None], *arguments: Any) -> None:
        """Queue work on the named thread. If it raises, this rank ends, and with it the TP group."""

        def check(future: asyncio.Future[None]) -> None:
            if not future.cancelled() and (error := future.exception()):
                logger.error("this rank failed", exc_info=error)
                self._ending.set()

        self._loop.run_in_executor(self._threads[thread], work, *arguments).add_done_callback(check)

    def _forward(self, message: Forward) -> None:
        self._cores.set_busy(True)
        try:
            self._model.step(message.batch(self._block_tables), [])
        finally:
            self._cores.set_busy(False)

    def _copy_chunks(self, message: CopyChunks, link: FollowerLink) -> None:
        slots = {chunk: ints(own) for chunk, own in message.slots}
        failures = self._copier.copy_chunks(message.tier, message.traffic, slots)
        self._loop.call_soon_threadsafe(link.send, [ChunksCopied(message.serial, failures)])


async def _beat(link: FollowerLink) -> None:
    """Send empty frames, by which the leader knows that this rank lives."""
    while True:
        link.send([])
        await asyncio.sleep(HEARTBEAT_S)
