"""The tool call parser takes tool calls out of an answer as it streams."""

from llm_engine.frontend.result import ToolCall, join_tool_calls
from llm_engine.frontend.tools.plan import ToolPlan
from llm_engine.frontend.tools.reader import CallReader, NotACallError, Reading


class ToolCallParser:
    """This parser reads one sample. It gives back as text whatever only looked like a call, or names no known tool."""

    def __init__(self, plan: ToolPlan) -> None:
        self._plan = plan
        self._reader = CallReader(plan.schemas)
        self._reading = self._read_answer()

    @property
    def calls(self) -> int:
        return self._reader.calls

    def parse(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        """Return the plain text and the pieces of calls that `text` adds. `last` marks the end of the sample."""
        reader = self._reader
        reader.unread, reader.ended = reader.unread + text, last
        next(self._reading, None)
        text, deltas, reader.text, reader.deltas = reader.text, join_tool_calls(reader.deltas), "", []
        return text, [
            each for each in deltas if (each.name or each.arguments) and (self._plan.several or not each.index)
        ]

    def _read_answer(self) -> Reading[None]:
        """White space is held, so that what stands around the calls is left out of the text."""
        reader = self._reader
        if self._plan.format.bare:
            yield from self._read_calls()
        while (yield from reader.peek()):
            if (yield from reader.accept(self._plan.format.opener)):
                yield from self._read_calls()
            elif not (yield from reader.next()).isspace():
                reader.release()
        if not reader.calls:
            reader.release()

    def _read_calls(self) -> Reading[None]:
        try:
            yield from self._plan.format.read_calls(self._reader)
        except NotACallError:
            if self._reader.in_call:
                self._reader.drop()
            elif self._reader.held.strip():
                self._reader.release()
