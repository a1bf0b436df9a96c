"""Each rank of a worker is a Ray actor. Ray starts, places and shows it; requests come by the router's own links."""

import logging
import os
import signal
import threading
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue

import psutil
import ray

from cluster.process.garbage_collection import calm_collector
from cluster.process.logs import start_logging
from cluster.process.open_files import watch_open_files
from cluster.process.pids import Pid
from kv_store.spec import StoreSpec
from llm_engine.config import EngineConfig
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.costs import Calibration

logger = logging.getLogger(__name__)
IDLE_HEARTBEAT_S = 2.0
WAKE_SIGNAL = signal.SIGURG  # It makes `serve` return. A process that does not expect it ignores it.


@dataclass(frozen=True)
class WorkerSetup:
    """What every worker of a cluster, and every replacement, starts from, whatever its model."""

    stores: tuple[StoreSpec, ...]
    secret: str = field(repr=False)
    core_board: Path
    log_folder: Path
    silence_s: float  # after which a rank is given up on


class WorkerActor:
    """One rank of a worker. After `load`, rank 0 is told to `lead` and the others to `follow`."""

    _encodes_images = False  # Any worker can, but only one that is expected to loads the tower ahead of need.

    def __init__(self, worker_id: str, title: str, rank: int, degree: int) -> None:
        self._id, self._title, self._rank, self._degree = worker_id, title, rank, degree
        self._wakes: SimpleQueue[bool] = SimpleQueue()  # Each says whether the rank still runs.
        signal.signal(WAKE_SIGNAL, lambda *_: self._wakes.put(True))

    def __repr__(self) -> str:
        return self._title

    def pid(self) -> Pid:
        return Pid.of(psutil.Process())

    def load(self, setup: WorkerSetup, config: EngineConfig, threads: int | None, slot: int) -> None:
        """Load this rank's shard of the model. `slot` is its place on the host's core board."""
        from decode_node.job import DecodeJob
        from llm_engine.parallel.sharding import shard_config
        from node_runtime.server import WorkerServer
        from node_runtime.tp.follower import Follower
        from prefill_node.job import PrefillJob

        self._setup, rank, degree = setup, self._rank, self._degree
        self._start_logging()
        watch_open_files()
        logger.info("loading %s in process %d", config.model, os.getpid())
        try:
            cores = CoreShare(threads, setup.core_board, slot)
            if rank:
                self._follower = Follower(shard_config(config, rank, degree), setup.stores, cores, setup.secret)
            else:
                jobs = (PrefillJob, DecodeJob)
                self._server = WorkerServer(self._id, config, setup.stores, cores, setup.secret, jobs, degree)
        except Exception:
            logger.exception("cannot start")
            raise

    def follow(self) -> int:
        """Start to take steps from rank 0, and return the port that it must connect to."""
        port = self._follower.start()
        threading.Thread(target=self._watch_follower, name="watch the follower", daemon=True).start()
        return port

    def lead(
        self, host: str, follower_ports: list[int], num_blocks: int, earlier: Calibration | None
    ) -> tuple[int, Calibration | None]:
        """Connect to the other ranks, and start to serve. Return the port for the router, and the calibration.

        With a like worker's `earlier` calibration it starts at once, since a request may be waiting for it.
        """
        if follower_ports:
            self._server.lead(follower_ports, self._setup.silence_s, self._setup.core_board.parent)
        self._server.node.idle_heartbeat_s = min(IDLE_HEARTBEAT_S, self._setup.silence_s / 5)
        self._server.node.scheduler.allocator.pool.resize(num_blocks)
        self._server.calibration = earlier
        self._server.prefault(head_start=not earlier)
        calm_collector()
        port = self._server.start(host)
        if self._encodes_images and self._server.node.images:
            self._server.node.images.preload()
        return port, self._server.calibration

    def resize_pool(self, num_blocks: int) -> list[range]:
        """Have rank 0 use this many KV blocks, and return the others, which the followers must then `discard`."""
        return self._server.resize_pool(num_blocks)

    def discard(self, runs: list[range]) -> None:
        self._follower.discard(runs)

    def become(self, worker_id: str) -> None:
        """Take a new id after a change of role. Ray keeps an actor's name, class and repr for life."""
        old_id, self._id = self._id, worker_id
        logger.info("becoming %s", worker_id)
        self._start_logging()
        logger.info("was %s, in process %d", old_id, os.getpid())
        if not self._rank:
            self._server.id = worker_id

    def serve(self) -> bool:
        """Block until the rank ends or gets `WAKE_SIGNAL`, which lets other calls in. Return whether it still runs.

        The caller so hears of the actor's death the moment that Ray does. This holds the main thread on purpose:
        while that is free, Ray takes the GIL a hundred times a second to look for signals.
        """
        return self._wakes.get()

    def _watch_follower(self) -> None:
        self._follower.wait()
        self._wakes.put(False)

    def _start_logging(self) -> None:
        source = f"{self._id}-rank-{self._rank}" if self._rank else self._id
        start_logging(self._setup.log_folder, source, also_to_stderr=True)


# The dashboard shows an actor's class.
@ray.remote
class PrefillWorker(WorkerActor):
    """A rank of a worker that starts in the prefill pool."""

    _encodes_images = True


@ray.remote
class DecodeWorker(WorkerActor):
    """A rank of a worker that starts in the decode pool."""
