"""A worker keeps one `WorkerRequest` for each open request, and runs a prefill job or a decode job on it."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, Generic, TypeVar

from kv_store.connector import Failure
from kv_store.keys import image_chunk
from llm_engine.cache.allocator import BlockTables
from llm_engine.checkpoint.lora.content import open_adapter
from llm_engine.core.sequence import KVReservation, Sequence, SequenceGroup
from llm_engine.core.step import SequenceOutput
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.errors import RequestError
from llm_engine.spec.images import PromptImage
from node_runtime.images import WorkerImages
from node_runtime.kv_transfer.manager import KVTransferManager
from node_runtime.kv_transfer.receiver import KVReceiver
from node_runtime.step_loop import StepLoop
from node_runtime.token_stream import TokenStream
from worker_link import messages as m

logger = logging.getLogger("clusterctl.worker")
Start = TypeVar("Start", bound=m.RequestMessage)


class Job(ABC, Generic[Start]):
    """The prefill or the decoding of one request. It owns its sequences. Every worker can do both jobs."""

    starts_with: ClassVar[type[m.RequestMessage]]  # the class of the message that asks for this job

    def __init__(self, request: "WorkerRequest", message: Start) -> None:
        self.request, self.message, self.remote_id = request, message, request.remote_id

    @abstractmethod
    def start(self) -> None:
        """Add the job's sequences to the step loop. By now `request.kv` has all that could be loaded."""

    def handle(self, message: m.RequestMessage) -> None:
        """Act on a message that concerns this job. It may come before `start`."""
        raise TypeError(f"{type(self).__name__} takes no {type(message).__name__}")

    def on_started(self, cached_tokens: int) -> None:
        """React to a sequence that has joined the batch, with this many tokens that it need not compute."""

    def want_images(self, images: list[PromptImage]) -> None:
        self.request.want_images(images)

    def on_computed(self, sequence: Sequence) -> None:
        """React to a step that has computed more of a prompt."""

    @abstractmethod
    def on_tokens(self, outcome: SequenceOutput) -> None:
        """Take the tokens that a step has drawn, and send them on."""

    @abstractmethod
    def close(self) -> None:
        """Remove the job's sequences, and free the KV that it has set aside."""


class WorkerRequest:
    """The owner of all that a request holds on this worker. `close` frees it."""

    def __init__(
        self,
        opened: m.Open,
        steps: StepLoop,
        kv_transfer: KVTransferManager,
        send: Callable[[m.ToRouter], None],
        stream: TokenStream,
        fingerprint: str,
        jobs: Mapping[type[m.RequestMessage], type[Job]],
        images: WorkerImages | None,
    ) -> None:
        """`jobs` has the class of each job, by the message that starts it."""
        self.remote_id, self.steps, self.send, self.stream = opened.remote_id, steps, send, stream
        self.group = SequenceGroup(
            opened.request, opened.output_token_ids, opened.precedence, opened.isolated_until, opened.min_slice
        )
        self._step_limit_s = opened.step_limit_s
        self.kv: KVReservation | None = None  # the KV of the group's tokens: loaded from a store, or kept by a prefill
        self._kv_transfer, self._fingerprint, self._jobs = kv_transfer, fingerprint, jobs
        self._receiver: KVReceiver | None = None
        self._job: Job | None = None
        self._starting: asyncio.Task[None] | None = None
        self._images = images
        self._wanted_images: dict[bytes, PromptImage] = {}  # by digest
        self._loading_images: dict[bytes, asyncio.Task[None]] = {}

    def handle(self, message: m.RequestMessage) -> None:
        """Start a job, or reserve or load the KV that it starts from. Pass any other message to the current job."""
        match message:
            case m.Prefill() | m.Resume():
                self.limit_steps(self._step_limit_s)
                self._job = self._jobs[type(message)](self, message)
                self._starting = asyncio.create_task(self._start(self._job))
            case m.Reserve():
                chain = self.group.chain
                self._receiver = KVReceiver(self.steps, self._kv_transfer, chain, message.length, self._fingerprint)
                self.send(m.Reserved(self.remote_id, self._receiver.granted, self._receiver.lacks()))
            case m.LoadChunks():
                if self._receiver:
                    self._receiver.offer(message.transfers)
                    if self._receiver.unoffered_tokens <= m.near_handoff_tokens(self.steps.config.token_budget):
                        self.limit_steps(self._step_limit_s)
            case m.LoadImage(source=bytes(embeddings)):
                self._take_embeddings(message.digest, embeddings)
            case m.LoadImage(source=m.Transfer() as transfer):
                self._loading_images[message.digest] = asyncio.create_task(self._load_image(message.digest, transfer))
            case _:
                assert self._job, "the router sends it only after the message that starts the job"
                self._job.handle(message)

    def resume_now(self, samples: list[tuple[int, int]]) -> None:
        """Go on from a prefill that has just ended here, so that its samples miss no step."""
        self._job = self._jobs[m.Resume](self, m.Resume(self.remote_id, samples))
        self._job.start()

    def want_images(self, images: list[PromptImage]) -> None:
        """Ask the router for the embeddings of those images that are not on their way yet."""
        if new := {image.digest: image for image in images if image.digest not in self._wanted_images}:
            self._wanted_images |= new
            self.send(m.ImagesWanted(self.remote_id, list(new.values())))

    def once_started(self, callback: Callable[[], None]) -> None:
        """Call back when the current job has started, or has failed to."""
        assert self._starting
        self._starting.add_done_callback(lambda _: callback())

    def publish(
        self, transfers: list[m.Transfer], chain: TokenChain, tables: BlockTables | None, over_s: float = 0.0
    ) -> None:
        """Copy chunks to the stores in the background, spread over `over_s`, and tell the router how each has ended."""

        def report(results: list[m.TransferResult], seconds: float) -> None:
            self.send(m.Published(self.remote_id, results, seconds))

        self._kv_transfer.publish(transfers, chain, tables, report, over_s)

    def limit_steps(self, seconds: float) -> None:
        """Keep the worker's steps within this time, for as long as the request is open."""
        self.steps.scheduler.step_limits_s[self] = seconds

    def log(self, what: str) -> None:
        logger.info("request %s: %s", self.group.request.id, what)

    def close(self) -> None:
        self.steps.scheduler.step_limits_s.pop(self, None)
        if self._starting:
            self._starting.cancel()
        for task in self._loading_images.values():
            task.cancel()
        if self._job:
            self._job.close()
        if self.kv:
            self.steps.drop(self.kv)
        if self._receiver:
            self._receiver.close()

    def _take_embeddings(self, digest: bytes, embeddings: bytes) -> None:
        del self._wanted_images[digest]
        self.steps.give_embeddings(self.group, digest, embeddings)

    async def _load_image(self, digest: bytes, transfer: m.Transfer) -> None:
        """Load the chunk whose key the request itself gives, so that no foreign embeddings can get in."""
        assert self._images and self.steps.config.vision
        own = image_chunk(self.steps.config.vision, self.group.request, self._wanted_images[digest])
        loaded = await self._images.load(transfer._replace(chunk=own))
        failure = loaded if isinstance(loaded, Failure) else None
        self.send(m.ImageLoaded(self.remote_id, digest, m.TransferResult(transfer, failure)))
        if isinstance(loaded, bytes):
            self._take_embeddings(digest, loaded)

    async def _start(self, job: Job) -> None:
        """Start a job once its frontend is connected and its KV is loaded."""
        request = self.group.request
        try:
            await self.stream.wait_for_frontend()
            if request.adapter:  # If it is lost, that must end this request, and not a step.
                await asyncio.to_thread(open_adapter, request.adapter)
            if receiver := self._receiver:
                # An urgent request does not wait in line for blocks. It takes them by preemption, and recomputes.
                self.kv = await receiver.complete(waits_for_blocks=not self.group.precedence.urgent)
                self._receiver = None
                self.send(m.Loaded(self.remote_id, receiver.tokens_by_tier, receiver.results, receiver.seconds))
            job.start()
        except RequestError as error:
            self.send(m.Failed(self.remote_id, error.code, error.message))
        except Exception:
            logger.exception("request %s could not start", request.id)
            self.send(m.Failed(self.remote_id, "internal_error", "a worker could not start the request; see its log"))
