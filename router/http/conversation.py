"""The Responses and Messages APIs both send a conversation in pieces, which this module gathers into chat messages."""

from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from llm_engine.frontend.messages import PART_SEPARATOR, CalledFunction, ContentPart, Message, PastToolCall
from llm_engine.spec.errors import RequestError

T = TypeVar("T")
Speaker = Literal["system", "user", "assistant"]


def required(value: T | None, param: str) -> T:
    """Return a field that its record's type needs, or refuse the request for leaving it out."""
    if value is None:
        raise RequestError("invalid_request", f"{param}: this is required", param)
    return value


def hosted_tool(kind: str, param: str) -> RequestError:
    message = f"{param}: the tool {kind!r:.80} is built into a hosted service, and is not offered; turn it off"
    return RequestError("invalid_request", message, param)


def joined(texts: Iterable[str]) -> str:
    return PART_SEPARATOR.join(filter(None, texts))


class Conversation:
    """Pieces that follow each other in one role become one message, since many templates insist that roles alternate.

    A turn that the client sends back is thus the same message as the chat API would have had.
    """

    def __init__(self) -> None:
        self.messages: list[Message] = []

    def add_text(self, role: Speaker, text: str) -> None:
        # Templates refuse a later system message, drop it, or move it to the top, where it would change the prefix.
        if role == "system" and self.messages and self.messages[-1].role != "system":
            role = "user"
        content = self._turn(role).content
        assert isinstance(content, list)
        if text:
            content.append(ContentPart("text", text))

    def add_reasoning(self, text: str) -> None:
        if text:
            turn = self._turn("assistant")
            turn.reasoning = joined((turn.reasoning or "", text))

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        turn = self._turn("assistant")
        turn.tool_calls = turn.tool_calls or []
        turn.tool_calls.append(PastToolCall(CalledFunction(name, arguments), call_id, "function"))

    def add_result(self, call_id: str, text: str) -> None:
        self.messages.append(Message("tool", text, tool_call_id=call_id))

    def _turn(self, role: Speaker) -> Message:
        if not self.messages or self.messages[-1].role != role:
            self.messages.append(Message(role, []))
        return self.messages[-1]
