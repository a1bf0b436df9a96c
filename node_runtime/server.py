"""The worker server loads the model, opens the stores, and runs a node that the router can dial."""

import asyncio
import logging
import os
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from kv_store.buffer import KVBuffer
from kv_store.factory import open_connector
from kv_store.spec import StoreSpec
from llm_engine.config import EngineConfig
from llm_engine.core.image_encoder import ImageEncoder
from llm_engine.core.loader import load_draft_model, load_model
from llm_engine.core.overlap import open_runner
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.costs import Calibration
from node_runtime.images import WorkerImages
from node_runtime.kv_transfer.copier import KVCopier
from node_runtime.node import Node
from node_runtime.prefault import Prefaulter, regions_of
from node_runtime.tp.followers import Followers
from node_runtime.tp.leader import TPModel
from node_runtime.worker_request import Job
from worker_link.stream import accept

logger = logging.getLogger("clusterctl.worker")
REPORT_TIMEOUT_S = 1.0


class WorkerServer:
    """A server that runs the node on an event loop and a thread of its own. A failure there ends the process."""

    def __init__(
        self,
        worker_id: str,
        config: EngineConfig,
        stores: Sequence[StoreSpec],
        cores: CoreShare,
        secret: str,
        jobs: Sequence[type[Job]],
        degree: int = 1,
    ) -> None:
        """With a `degree` above 1 this is rank 0, which must `lead` the others before it starts."""
        self.id, self._secret, self._cores = worker_id, secret, cores
        self._connectors = [open_connector(spec) for spec in stores]
        buffers = [KVBuffer(connector, connector.spec.ttl_s) for connector in self._connectors]
        self.model = load_model(config, cores) if degree == 1 else TPModel(config, degree, cores, buffers)
        copier = self.model if isinstance(self.model, TPModel) else KVCopier(buffers, self.model.kv)
        images = WorkerImages(ImageEncoder(config, cores.for_tower()), buffers) if config.vision else None
        runner = open_runner(config, self.model)
        self.node = Node(config, runner, copier, cores, jobs, load_draft_model(config, cores), images)
        self._loop = asyncio.SelectorEventLoop()  # it writes at once, so a frame is out before the step that follows
        self._closing = asyncio.Event()
        self.calibration: Calibration | None = None  # If it is set before `start`, no steps are timed.
        self._calibrated = threading.Event()
        self._thread: threading.Thread | None = None
        self._token_bytes = config.layout.token_bytes
        self._prefaulter: Prefaulter | None = None

    def prefault(self, head_start: bool) -> None:
        """Have the system provide the memory of the KV pool, and of the cluster's own stores, ahead of use."""
        owned = (each for each in self._connectors if each.spec.owned)
        regions = regions_of(self.model.kv, self.node.scheduler.allocator.pool, owned)
        self._prefaulter = Prefaulter(regions, self._token_bytes, self._cores, lambda: self.model.progress)
        self._prefaulter.start(head_start)

    def resize_pool(self, num_blocks: int) -> list[range]:
        """Change the size of the KV pool while it serves, and return the blocks whose memory is given back."""
        runs = asyncio.run_coroutine_threadsafe(self.node.resize_pool(num_blocks), self._loop).result()
        self.model.kv.discard(runs)
        return runs

    def lead(self, ports: Sequence[int], silence_s: float, folder: Path | None = None) -> None:
        """Form the TP group with the followers on `ports`, by rank. Losing one then ends this process."""
        assert isinstance(self.model, TPModel)
        self.model.form(Followers(ports, self._secret, silence_s, self._abandon), folder)

    def _abandon(self, cause: str) -> NoReturn:
        """End this process because another rank is lost, and tell the router first."""
        # A step may be waiting for that rank in a call that nothing can interrupt.
        logger.error("%s failed: %s", self.id, cause)
        reported = threading.Event()
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self.node.report_crash, cause)
            self._loop.call_soon_threadsafe(reported.set)
            reported.wait(REPORT_TIMEOUT_S)
        os._exit(1)

    def start(self, host: str) -> int:
        """Measure the worker's costs, listen on a free port, and return it."""
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._thread = threading.Thread(target=self._run, args=(listener,), name=self.id, daemon=True)
        self._thread.start()
        self._calibrated.wait()
        return listener.getsockname()[1]

    def close(self) -> None:
        if self._prefaulter:
            self._prefaulter.close()
        if self._thread and self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()
        for connector in self._connectors:
            connector.close()
        self.model.close()

    def _run(self, listener: socket.socket) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve(listener))
        except Exception:
            # After a failed step nothing in the pool can be trusted. The requests move, and the worker is replaced.
            logger.exception("%s failed", self.id)
            os._exit(1)

    async def _serve(self, listener: socket.socket) -> None:
        async def on_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with suppress(ConnectionError, asyncio.CancelledError):
                frontend, link = await accept(reader, writer, self._secret)
                await (self.node.frontends.serve(frontend, link) if frontend else self.node.serve(link))

        self.calibration = await self.node.calibrate(self.calibration)
        self._calibrated.set()
        async with await asyncio.start_server(on_connection, sock=listener), asyncio.TaskGroup() as tasks:
            running = tasks.create_task(self.node.run())
            await self._closing.wait()
            running.cancel()
