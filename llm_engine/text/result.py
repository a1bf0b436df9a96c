"""An answer as text. The APIs and `LLM` write their own formats from these records."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from llm_engine.spec.sampling import Token

Finish = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ToolCall:
    """A tool call or, in a delta, a piece of one. Only the first piece of a call has its id and its name."""

    index: int  # among the calls of one sample
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class Usage:
    """The token counts of one request."""

    prompt_tokens: int  # Each prompt counts once, whatever n is.
    completion_tokens: int  # of all samples together
    cached_tokens: int
    reasoning_tokens: int = 0  # of the completion tokens


class FinishedJson(NamedTuple):
    """Finished JSON, which must fit its whole schema before the client is sent its end."""

    tool: str  # the tool whose arguments the text is, or "" if it is the answer
    text: str
    may_be_cut: bool = False  # One of the request's own stops ended it, so it need not be whole.


@dataclass(slots=True)
class CompletionOutput:
    """The output of one choice: either all of it, or the delta that one token adds.

    A delta's text may be empty, or may hold what earlier tokens kept back.
    """

    index: int  # The index of a choice is prompt * n + sample.
    tokens: list[Token] = field(default_factory=list)  # A delta has one token, or none if max_tokens is 0.
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: Finish | None = None
    stop_reason: str | int | None = None  # the request's stop string or stop token that ended the choice
    call_is_cut: bool = False  # The choice ended within its last call.
    reasoning_tokens: int = 0  # A delta's count includes the earlier tokens whose reasoning was kept back.
    unchecked: tuple[FinishedJson, ...] = ()  # The reader of a delta checks these before it passes the delta on.

    def add(self, delta: "CompletionOutput") -> None:
        """Append the next delta of this choice."""
        self.tokens += delta.tokens
        self.text += delta.text
        self.reasoning += delta.reasoning
        self.reasoning_tokens += delta.reasoning_tokens
        if delta.tool_calls:
            self.tool_calls = join_tool_calls([*self.tool_calls, *delta.tool_calls])
        self.call_is_cut = delta.call_is_cut
        self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason


def join_tool_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    """Join the pieces that have the same index into whole calls."""
    calls: dict[int, ToolCall] = {}
    for piece in pieces:
        call = calls.get(piece.index)
        calls[piece.index] = replace(call, arguments=call.arguments + piece.arguments) if call else piece
    return list(calls.values())
