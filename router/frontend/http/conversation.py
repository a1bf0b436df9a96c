"""The Responses and Messages APIs both send a conversation in pieces, which this module gathers into chat messages."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

from llm_engine.spec.errors import RequestError
from llm_engine.text.messages import PART_SEPARATOR, CalledFunction, ContentPart, Message, PastToolCall, check_media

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
    """The assistant's reasoning, text and calls that follow each other become one message, as in a chat."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._part_params: dict[tuple[int, int], str] = {}

    def messages(self) -> list[Message]:
        """Return the messages, or refuse media in the user's last one under the name that this API has for it."""
        check_media(self._messages, lambda place, index: self._part_params[place, index])
        return self._messages

    def add_parts(self, role: Speaker, parts: Mapping[str, ContentPart]) -> None:
        """Add a message's parts, each under its name in the request."""
        if role != "assistant":
            self._messages.append(Message(role, []))
        content = self._turn(role).content
        assert isinstance(content, list)
        for param, part in parts.items():
            if part.words:
                self._part_params[len(self._messages) - 1, len(content)] = param
                content.append(part)

    def add_reasoning(self, text: str) -> None:
        if text:
            turn = self._turn("assistant")
            turn.reasoning = joined((turn.reasoning or "", text))

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        turn = self._turn("assistant")
        turn.tool_calls = turn.tool_calls or []
        turn.tool_calls.append(PastToolCall(CalledFunction(name, arguments), call_id, "function"))

    def add_result(self, call_id: str, text: str) -> None:
        self._messages.append(Message("tool", text, tool_call_id=call_id))

    def _turn(self, role: Speaker) -> Message:
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(Message(role, []))
        return self._messages[-1]
