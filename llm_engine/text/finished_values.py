"""This module finds the JSON in a sample that must be checked against its schema, as soon as it is finished."""

from collections.abc import Collection, Iterator

import msgspec

from llm_engine.text.grammar.build import ANSWER
from llm_engine.text.result import CompletionOutput, Finished


class FinishedValues:
    """This class gathers a sample's answer, if that has a schema, and the arguments of its calls of `strict` tools."""

    def __init__(self, has_schema: bool, strict: Collection[str]) -> None:
        self._strict = strict
        self._answer: list[str] | None = [] if has_schema else None
        self._tool: str | None = None  # This is set while a call of a strict tool is unfinished.
        self._arguments = ""

    def add(self, delta: CompletionOutput) -> Iterator[Finished]:
        """Yield what a delta finishes. A client may run a call once its arguments close, so that finishes it."""
        for piece in delta.tool_calls:
            if piece.id:
                yield from self._end_call()
                self._answer = None
                self._tool = piece.name if piece.name in self._strict else None
            if self._tool is not None:
                self._arguments += piece.arguments
                if "}" in piece.arguments and _is_json(self._arguments):
                    yield from self._end_call()
        if delta.finish_reason and not delta.call_is_cut:
            yield from self._end_call()
        if self._answer is not None:
            self._answer.append(delta.text)
            if delta.finish_reason == "stop":
                yield Finished(ANSWER, "".join(self._answer), may_be_cut=delta.stop_reason is not None)

    def _end_call(self) -> Iterator[Finished]:
        if self._tool is not None:
            yield Finished(self._tool, self._arguments)
        self._tool, self._arguments = None, ""


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
