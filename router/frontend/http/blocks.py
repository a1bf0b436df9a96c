"""The blocks into which the Responses and Messages APIs both divide an answer."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from llm_engine.text.result import CompletionOutput, ToolCall
from llm_engine.text.surrogates import replace_lone_escapes
from router.frontend.http.streaming import Writer, named_event
from router.frontend.reply import ReplyStream

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """One run of reasoning, one run of text, or one tool call."""

    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # A call's pieces are those of its arguments.
    cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> dict[str, Any]:
        """Return a call's arguments as an object, which is empty unless they are whole."""
        try:
            return msgspec.json.decode(replace_lone_escapes(self.text.encode()), type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            return {}


class BlockWriter(Writer):
    """A writer that keeps one block open at a time. A subclass gives its API's events for a block."""

    def __init__(self, reply: ReplyStream) -> None:
        self._reply = reply
        self._blocks: list[Block] = []
        self._last_delta = CompletionOutput(0)

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Any]: ...

    @abstractmethod
    def _extended(self, block: Block, piece: str) -> Iterator[Any]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Any]: ...

    @abstractmethod
    def _finish(self) -> object:
        """Return the whole answer, once every block is closed."""

    async def answer(self) -> object:
        async for delta in self._reply:
            for _ in self._read(delta):
                pass
        return self._finish()

    def events(self, delta: CompletionOutput) -> bytes:
        return b"".join(map(named_event, self._read(delta)))

    def _read(self, delta: CompletionOutput) -> Iterator[Any]:
        """Add a delta to the blocks, and yield the events that report it."""
        self._last_delta = delta
        calls = delta.tool_calls
        # One token may hold the end of a call and then text.
        while calls and not calls[0].id:
            yield from self._add("call", calls[0].arguments)
            calls = calls[1:]
        if delta.reasoning:
            yield from self._add("reasoning", delta.reasoning)
        if delta.text:
            yield from self._add("text", delta.text)
        for call in calls:
            yield from self._add("call", call.arguments, call)
        if delta.finish_reason:
            if not self._blocks:  # Clients expect an answer to have at least one block.
                yield from self._add("text", "")
            last = self._blocks[-1]
            last.cut_short = delta.call_is_cut if last.kind == "call" else delta.finish_reason == "length"
            yield from self._closed(last)

    def _add(self, kind: BlockKind, piece: str, call: ToolCall | None = None) -> Iterator[Any]:
        blocks = self._blocks
        if not blocks or blocks[-1].kind != kind or (call and call.id):
            if blocks:
                yield from self._closed(blocks[-1])
            blocks.append(Block(len(blocks), kind, call.id, call.name) if call else Block(len(blocks), kind))
            yield from self._opened(blocks[-1])
        if piece:
            blocks[-1].pieces.append(piece)
            yield from self._extended(blocks[-1], piece)
