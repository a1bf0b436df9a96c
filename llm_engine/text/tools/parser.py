"""The tool call parser takes tool calls out of an answer as it streams."""

from llm_engine.text.reasoning import ChannelParser, TagParser
from llm_engine.text.result import ToolCall, join_tool_calls
from llm_engine.text.scanners import QuotedCode
from llm_engine.text.tools.plan import ToolPlan
from llm_engine.text.tools.reader import CallReader, NotACallError, Reading


class ToolCallParser:
    """The parser of one sample. What stands in quoted code, or names no known tool, is given back as text."""

    def __init__(self, plan: ToolPlan, reasoning: TagParser | ChannelParser | None = None) -> None:
        self._plan, self._reasoning = plan, reasoning
        self.reader = CallReader(plan.schemas)
        self._code = QuotedCode()
        self._broken_call: int | None = None
        self._reading = self._read_answer()

    @property
    def call_is_cut(self) -> bool:
        """Tell whether the last call that was reported lacks its end."""
        last_reported = self.reader.num_calls - 1 if self._plan.parallel else 0
        unfinished = self.reader.num_calls - 1 if self.reader.in_call else self._broken_call
        return last_reported == unfinished

    def parse(self, text: str, last: bool, cut: bool = False) -> tuple[str, list[ToolCall]]:
        """Return the plain text and the pieces of calls that `text` adds.

        `last` marks the end of the sample. With `cut` that end is the token limit, so what may be markup is dropped.
        """
        reader = self.reader
        reader.unread += text.rstrip("\N{REPLACEMENT CHARACTER}") if cut else text  # A marker may not be ASCII.
        reader.ended = last and not cut
        next(self._reading, None)
        if cut and not (reader.num_calls or reader.unread or reader.held.strip()):
            reader.release()
        text, pieces = reader.text, join_tool_calls(reader.deltas)
        reader.text, reader.deltas = "", []
        pieces = [piece for piece in pieces if piece.name or piece.arguments]
        return text, pieces if self._plan.parallel else [piece for piece in pieces if piece.index == 0]

    def _read_answer(self) -> Reading[None]:
        """Read the whole answer. White space is held, so that what stands around calls is left out."""
        reader = self.reader
        if self._plan.format.bare:
            yield from self._read_calls()
        has_closed = False
        while char := (yield from reader.peek()):
            closer = self._reasoning.skipped_closer if self._reasoning and not has_closed else ""
            opener = yield from self._next_opener(char)
            if opener and self._code.is_open and (yield from self._calls_end_the_answer()):
                self._code = QuotedCode()
            may_be_markup = char in (opener[:1], closer[:1]) and not self._code.is_open
            if may_be_markup and (yield from reader.accept(opener)):
                yield from self._read_calls()
            elif may_be_markup and (yield from reader.accept(closer)):
                has_closed = True
                yield from reader.skip()
                reader.drop()
            else:
                self._code.add((yield from reader.next()))
                if not char.isspace():
                    reader.release()
        if not reader.num_calls:
            reader.release()

    def _next_opener(self, char: str) -> Reading[str]:
        """Return the opener that comes next, or "". `char` is the next character."""
        for opener in self._plan.format.openers:
            if char == opener[0] and (yield from self.reader.sees(opener)):
                return opener
        return ""

    def _calls_end_the_answer(self) -> Reading[bool]:
        """Tell whether all the rest is whole calls. Code would have been closed after them, so they are not quoted."""
        reader = self.reader
        trial, tried = ToolCallParser(self._plan), 0
        while True:
            text, _ = trial.parse(reader.unread[tried:], reader.ended)
            if text or reader.ended:
                return not text and trial.reader.num_calls > 0 and not trial.call_is_cut
            tried = len(reader.unread)
            yield

    def _read_calls(self) -> Reading[None]:
        """Read the calls after an opener. Whatever proves to be none is read again as text."""
        reader = self.reader
        calls_before, opener_end = reader.num_calls, len(reader.held)
        try:
            yield from self._plan.format.read_calls(reader)
        except NotACallError:
            if reader.in_call:
                self._broken_call = reader.num_calls - 1
                reader.drop()
            else:
                reader.put_back(opener_end if reader.num_calls == calls_before else 0)
                self._code.add(reader.held.lstrip())
                reader.release()
        if reader.num_calls > calls_before:
            self._code = QuotedCode()
