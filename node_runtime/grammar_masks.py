"""A worker's token masks, which it asks the grammar server for and never waits for.

A mask is computed while the model runs the step that needs it. If it is late, only its own sequence waits.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

import msgspec

from llm_engine.config import EngineConfig
from llm_engine.core.sequence import Sequence, SequenceGroup
from llm_engine.core.step import Draft
from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import TokenMask
from llm_engine.text.grammar import connection as c

logger = logging.getLogger("clusterctl.worker")

IDLE_PROCESSES = 16  # These are kept for later requests, with the grammars that they have compiled.
_decode = msgspec.msgpack.Decoder(c.GrammarReply).decode


class _MaskProcess:
    """The connection to one process of the grammar server, which serves all the samples of one request."""

    def __init__(
        self, process: c.GrammarProcess, on_ready: Callable[[], None], on_lost: Callable[["_MaskProcess"], None]
    ) -> None:
        self.grammar: str | None = None
        self.tenant = ""  # It keeps the grammars that it has compiled, which no other tenant may be able to time.
        self.sequences: set[Sequence] = set()
        self.attempt = 1  # This also counts the processes that died or stalled on its request.
        self._positions: dict[int, int] = {}  # The process has this many output tokens of each sample.
        self._pending: deque[TokenMask] = deque()
        self._low_priority = False
        self._process, self._on_ready, self._on_lost = process, on_ready, on_lost
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: list[bytes] = []
        self._task = asyncio.create_task(self._receive())

    @property
    def reusable(self) -> bool:
        return not (self._pending or self._low_priority)

    def start(self, request: EngineRequest) -> None:
        assert request.sampling.grammar is not None
        self.grammar, self.tenant = request.sampling.grammar, request.cache_tenant
        self._positions.clear()
        self.attempt = 1
        self._send(c.Start(self.grammar, request.n))

    def ask(self, sequence: Sequence, mask: TokenMask) -> None:
        sample = sequence.samples[0]  # The samples of a prefill have no tokens yet, and so share one mask.
        self._send(c.NextMask(sample, sequence.token_ids[sequence.prompt_len + self._positions.get(sample, 0) :]))
        self._positions[sample] = len(sequence.token_ids) - sequence.prompt_len
        self._pending.append(mask)
        self.sequences.add(sequence)

    def ask_draft(self, sequence: Sequence, draft: Draft) -> None:
        self._send(c.DraftMasks(sequence.samples[0], draft.token_ids))
        self._pending += draft.masks

    def watch(self) -> None:
        """End the process if it owes a mask and has stalled. It is then lost like one that has died."""
        if self._pending:
            self._process.give_up_if_stalled()

    def close(self) -> None:
        """End the process, even in the middle of a mask."""
        self._task.cancel()
        self._process.kill()
        if self._writer:
            self._writer.transport.abort()
        else:
            self._task.add_done_callback(lambda _: self._process.close())

    def _send(self, message: c.Start | c.NextMask | c.DraftMasks) -> None:
        if self._writer is None or self._unsent:
            self._unsent.append(c.encode_frame(message))
        elif not self._writer.is_closing():
            self._writer.write(c.encode_frame(message))

    async def _receive(self) -> None:
        try:
            reader, self._writer = await asyncio.open_unix_connection(sock=self._process.socket)
            self._process.forked(await reader.readexactly(c.PID_BYTES))
            self._writer.writelines(self._unsent)
            self._unsent.clear()
            while True:
                answer = _decode(await reader.readexactly(int.from_bytes(await reader.readexactly(c.HEADER_BYTES))))
                self._low_priority = answer.low_priority
                self._process.answered()
                self._fill(answer)
        except (OSError, EOFError):
            self._on_lost(self)
        except Exception:
            logger.exception("reading a grammar's masks failed, so another process takes over")
            self._on_lost(self)

    def _fill(self, answer: c.GrammarReply) -> None:
        mask = self._pending.popleft()
        mask.forced = answer.forced
        mask.value = RequestError(*answer.error) if answer.error else answer.mask or None
        if mask.missed or mask.awaited:
            self._on_ready()


class GrammarMasks:
    """A `MaskSource` that gives each request with a grammar one process, whose work all its samples share.

    It lives on the worker's event loop, and calls `on_ready` when a sequence that has skipped steps can go on.
    """

    def __init__(self, config: EngineConfig, on_ready: Callable[[], None]) -> None:
        self._server, self._on_ready = c.GrammarServer(config), on_ready
        self._busy: dict[SequenceGroup, _MaskProcess] = {}
        self._idle: list[_MaskProcess] = []  # The one that was used last comes last.
        self._watch_timer: asyncio.TimerHandle | None = None

    def request(self, sequence: Sequence) -> None:
        """Start on the mask for the sequence's next token, if it needs one."""
        if sequence.needs_mask:
            sequence.mask = TokenMask()
            self._ask(sequence, sequence.mask)

    def request_draft(self, sequence: Sequence, draft: Draft) -> None:
        """Start on the masks of a draft's rows. One that is not ready in time only ends the draft there."""
        # A process that has taken over since the sequence asked for its own mask does not know its tokens.
        if (process := self._busy.get(sequence.group)) and sequence in process.sequences:
            process.ask_draft(sequence, draft)

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence that has ended. A request's last sequence frees its process."""
        if not (process := self._busy.get(sequence.group)):
            return
        process.sequences.discard(sequence)
        if not process.sequences:
            del self._busy[sequence.group]
            if process.reusable:
                self._idle.append(process)
            else:
                process.close()
            if len(self._idle) > IDLE_PROCESSES:
                self._idle.pop(0).close()

    def close(self) -> None:
        for process in (*self._busy.values(), *self._idle):
            process.close()
        self._busy, self._idle = {}, []
        if self._watch_timer:
            self._watch_timer.cancel()
        self._server.close()

    def _ask(self, sequence: Sequence, mask: TokenMask) -> None:
        try:
            if sequence.group not in self._busy:
                self._busy[sequence.group] = self._take_process(sequence.request)
                self._watch_timer = self._watch_timer or asyncio.get_running_loop().call_later(c.WATCH_S, self._watch)
            self._busy[sequence.group].ask(sequence, mask)
        except RequestError as error:
            mask.value = error

    def _watch(self) -> None:
        for process in self._busy.values():
            process.watch()
        self._watch_timer = asyncio.get_running_loop().call_later(c.WATCH_S, self._watch) if self._busy else None

    def _on_lost(self, process: _MaskProcess) -> None:
        """Ask another process for the masks that a dead one owed, unless too many have died on this request."""
        self._busy = {group: other for group, other in self._busy.items() if other is not process}
        # Whatever killed it may be about to kill the idle ones too.
        for other in {process, *self._idle}:
            other.close()
        self._idle = []
        for sequence in process.sequences:
            if sequence.mask and sequence.mask.value is None:
                if process.attempt == c.MAX_ATTEMPTS:
                    sequence.mask.value = c.server_stopped()
                    continue
                self._ask(sequence, sequence.mask)
                if successor := self._busy.get(sequence.group):
                    successor.attempt = process.attempt + 1
        self._on_ready()

    def _take_process(self, request: EngineRequest) -> _MaskProcess:
        """Prefer a tenant's idle process that has just compiled the same grammar, then any other, then a new one."""
        own = [process for process in self._idle if process.tenant == request.cache_tenant]
        if own:
            process = max(reversed(own), key=lambda each: each.grammar == request.sampling.grammar)
            self._idle.remove(process)
        else:
            process = _MaskProcess(self._server.connect(), self._on_ready, self._on_lost)
        process.start(request)
        return process
