"""The Ray actors. Ray starts, places and shows them; requests reach them by the router's own links."""

import logging
import os
import threading
from dataclasses import dataclass, field
from pathlib import Path

import ray

from cluster.logs import start_logging
from kv_store.spec import StoreSpec
from llm_engine.cores import CoreShare
from llm_engine.spec.config import EngineConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerSetup:
    """What every worker of a cluster, and every replacement, starts from."""

    config: EngineConfig
    stores: tuple[StoreSpec, ...]
    secret: str = field(repr=False)
    threads: int | None
    core_board: Path
    log_folder: Path


class WorkerActor:
    def __init__(self, worker_id: str) -> None:
        self._id = worker_id

    def __repr__(self) -> str:
        return self._id

    def whereabouts(self) -> tuple[str, int]:
        return ray.util.get_node_ip_address(), os.getpid()

    def load(self, setup: WorkerSetup, slot: int, host: str) -> int:
        """Loads the model and returns the port for the router to connect to."""
        from decode_node.job import DecodeJob
        from node_runtime.server import WorkerServer
        from prefill_node.job import PrefillJob

        start_logging(setup.log_folder, self._id, also_to_stderr=True)
        logger.info("loading %s in process %d", setup.config.model, os.getpid())
        try:
            cores = CoreShare(setup.threads, setup.core_board, slot)
            self._server = WorkerServer(
                self._id, setup.config, setup.stores, cores, setup.secret, jobs=(PrefillJob, DecodeJob)
            )
            return self._server.start(host)
        except Exception:
            logger.exception("cannot start")
            raise

    def serve(self) -> None:
        """Never returns, so the caller hears of the actor's death the moment that Ray does."""
        threading.Event().wait()


# The dashboard and `ps` show an actor's class.
@ray.remote
class PrefillWorker(WorkerActor):
    pass


@ray.remote
class DecodeWorker(WorkerActor):
    pass
