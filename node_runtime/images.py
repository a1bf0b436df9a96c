"""A worker encodes images for the whole cluster, and loads the embeddings that its own requests need.

Both run on threads beside the steps.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from kv_store.buffer import KVBuffer
from kv_store.connector import Failure
from kv_store.keys import Chunk
from llm_engine.core.image_encoder import ImageEncoder
from llm_engine.spec.errors import RequestError
from worker_link import messages as m

logger = logging.getLogger("clusterctl.worker")


class WorkerImages:
    """The worker's vision tower and its way to the stores. Call it on the worker's event loop."""

    def __init__(self, encoder: ImageEncoder, buffers: Sequence[KVBuffer]) -> None:
        self._encoder, self._buffers = encoder, buffers
        self._tower_thread, self._store_threads = ThreadPoolExecutor(1, "vision"), ThreadPoolExecutor(4, "images")

    def preload(self) -> None:
        """Load the tower in the background. If that fails, the first image tries again and reports why."""
        self._tower_thread.submit(lambda: self._encoder.tower)

    async def encode(self, job: m.Encode, send: Callable[[m.ToRouter], None]) -> None:
        """Encode an image, publish its embeddings, and answer. Once cancelled, it reports only a put that has begun."""

        def report_put(done: asyncio.Future[list[m.TransferResult]]) -> None:
            if not done.cancelled():
                send(m.Published(job.remote_id, done.result()))

        loop = asyncio.get_running_loop()
        start_s, cancelled = loop.time(), Event()
        try:
            embeddings = await loop.run_in_executor(self._tower_thread, self._embeddings, job, cancelled)
        except asyncio.CancelledError:
            cancelled.set()  # The router counts this worker as free, and may send the next image at once.
            raise
        except RequestError as error:
            send(m.Failed(job.remote_id, error.code, error.message))
            return
        except Exception:
            logger.exception("could not encode an image")
            send(m.Failed(job.remote_id, "internal_error", "a worker could not encode an image; see its log"))
            return
        logger.info("encoded an image of %d tokens in %.2f s", job.image.tokens, loop.time() - start_s)
        putting = loop.run_in_executor(self._store_threads, self._put, job.publish, embeddings)
        putting.add_done_callback(report_put)
        has_failed = any(failure for _, failure in await asyncio.shield(putting))
        send(m.Encoded(job.remote_id, embeddings if job.sends_back or has_failed else b""))

    async def load(self, transfer: m.Transfer) -> bytes | Failure:
        return await asyncio.get_running_loop().run_in_executor(self._store_threads, self._get, transfer)

    def close(self) -> None:
        self._tower_thread.shutdown(wait=False, cancel_futures=True)
        self._store_threads.shutdown(cancel_futures=True)
        self._encoder.close()

    def _embeddings(self, job: m.Encode, cancelled: Event) -> bytes:
        self._encoder.cores.set_busy(True)
        try:
            return self._encoder.embeddings(job.image, job.file, cancelled)
        finally:
            self._encoder.cores.set_busy(False)

    def _put(self, transfers: list[m.Transfer], embeddings: bytes) -> list[m.TransferResult]:
        def fill(_: Chunk, out: memoryview) -> bool:
            out[:] = embeddings
            return True

        return [m.TransferResult(each, self._buffers[each.tier].put([each.chunk], fill)[0]) for each in transfers]

    def _get(self, transfer: m.Transfer) -> bytes | Failure:
        loaded: list[bytes] = []
        [failure] = self._buffers[transfer.tier].get([transfer.chunk], lambda _, data: loaded.append(bytes(data)))
        return failure or loaded[-1]
