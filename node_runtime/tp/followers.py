"""The leader keeps its links to the other ranks on a thread of their own, since all its other threads wait on them."""

import asyncio
import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NoReturn

from kv_store.connector import Failure
from kv_store.keys import Chunk
from llm_engine.spec.batch import Ints
from node_runtime.kv_transfer.copier import Traffic
from node_runtime.tp.link import CopyChunks, LeaderLink, ToFollower, dial

logger = logging.getLogger("clusterctl.worker")


class Followers:
    """The leader's links to the followers, which notice when one is lost. Any thread may call it."""

    def __init__(self, ports: Sequence[int], secret: str, silence_s: float, on_lost: Callable[[str], object]) -> None:
        """`ports` are those of ranks 1 and up. `on_lost` hears of a dead or silent one, and must end the group."""
        self._silence_s, self._on_lost = silence_s, on_lost
        self._serials = itertools.count()
        self._awaited: dict[int, Future[list[Failure | None]]] = {}
        self._links: dict[int, LeaderLink] = {}
        self._loop, self._closing = asyncio.SelectorEventLoop(), asyncio.Event()
        dialled: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(ports, secret, dialled), name="ranks", daemon=True)
        self._thread.start()
        dialled.result()

    def tell(self, message: ToFollower) -> None:
        """Send a message to every follower, and do not wait."""
        for link in self._links.values():
            self._loop.call_soon_threadsafe(link.send, [message])

    def copy_chunks(
        self, rank: int, tier: int, traffic: Traffic, slots: dict[Chunk, Ints]
    ) -> Future[list[Failure | None]]:
        """Ask one rank to copy chunks. The future holds each chunk's failure, or None."""
        serial = next(self._serials)
        frame: list[ToFollower] = [
            CopyChunks(serial, tier, traffic, [(chunk, own.tobytes()) for chunk, own in slots.items()])
        ]
        answer = self._awaited[serial] = Future()
        self._loop.call_soon_threadsafe(self._links[rank].send, frame)
        return answer

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self, ports: Sequence[int], secret: str, dialled: Future[None]) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                for rank, port in enumerate(ports, 1):
                    self._links[rank] = runner.run(dial(port, secret))
            except OSError as error:
                dialled.set_exception(error)
            else:
                dialled.set_result(None)
                runner.run(self._watch())
            for link in self._links.values():
                link.close()

    async def _watch(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            watches = [tasks.create_task(self._watch_rank(rank)) for rank in self._links]
            await self._closing.wait()
            for watch in watches:
                watch.cancel()

    async def _watch_rank(self, rank: int) -> None:
        try:
            await self._read(self._links[rank])
        except TimeoutError:
            self._on_lost(f"rank {rank} was silent for {self._silence_s:g} s")
        except ConnectionError:
            self._on_lost(f"rank {rank} ended")
        except Exception as error:  # nobody would answer the threads that wait for this rank
            logger.exception("a message from rank %d could not be handled", rank)
            self._on_lost(f"a message from rank {rank} could not be handled ({type(error).__name__})")

    async def _read(self, link: LeaderLink) -> NoReturn:
        while True:
            async with asyncio.timeout(self._silence_s):
                frame = await link.receive()
            for message in frame:
                self._awaited.pop(message.serial).set_result(message.failures)
