"""An answer as the fronts see it: a delta for each token, and the choice that they add up to."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from llm_engine.spec.sampling import Token

Finish = Literal["stop", "length", "tool_calls"]


class ToolCallDelta(NamedTuple):
    call: int  # counts the calls of one choice
    arguments: str  # the next piece of their JSON text
    id: str | None = None  # set, like the name, in a call's first delta only
    name: str | None = None


@dataclass(slots=True)
class Delta:
    """What one token adds to one choice. Its text may be empty, or may hold what earlier tokens kept back."""

    index: int  # of the choice: prompt * n + sample
    token: Token | None  # None only when max_tokens is 0
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
    finish_reason: Finish | None = None
    stop_reason: str | int | None = None  # the request's stop string or stop token that ended the choice

    @property
    def tokens(self) -> tuple[Token, ...]:
        return () if self.token is None else (self.token,)


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text


@dataclass
class Choice:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    finish_reason: Finish | None = None
    stop_reason: str | int | None = None

    def add(self, delta: Delta) -> None:
        self.text += delta.text
        self.reasoning += delta.reasoning
        for part in delta.tool_calls:
            if part.id is not None and part.name is not None:
                self.tool_calls.append(ToolCall(part.id, part.name, ""))
            self.tool_calls[part.call].arguments += part.arguments
        self.tokens += delta.tokens
        self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason


class Usage(NamedTuple):
    prompt_tokens: int  # each prompt counts once, whatever n is
    completion_tokens: int
    cached_tokens: int
