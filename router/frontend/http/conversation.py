"""The Responses and Messages APIs both send a conversation in pieces, which are gathered here into chat messages."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from llm_engine.spec.errors import RequestError
from llm_engine.text.messages import PART_SEPARATOR, CalledFunction, ContentPart, Message, PastToolCall

Speaker = Literal["system", "user", "assistant"]


def hosted_tool_error(kind: str, param: str) -> RequestError:
    message = f"{param}: the tool {kind!r:.80} is built into a hosted service, and is not offered; turn it off"
    return RequestError("invalid_request", message, param)


def join_texts(texts: Iterable[str]) -> str:
    return PART_SEPARATOR.join(filter(None, texts))


class Conversation:
    """A builder of messages. The assistant's consecutive reasoning, text and calls become one, as in a chat."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.part_params: dict[tuple[int, int], str] = {}  # each part's name in the request, by message and part

    def add_parts(self, role: Speaker, parts: Mapping[str, ContentPart]) -> None:
        """Add a message's parts, each under its name in the request."""
        if role != "assistant":
            self.messages.append(Message(role, []))
        self._extend(self._turn(role), parts)

    def add_reasoning(self, text: str) -> None:
        if text:
            turn = self._turn("assistant")
            turn.reasoning = join_texts((turn.reasoning or "", text))

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        turn = self._turn("assistant")
        turn.tool_calls = turn.tool_calls or []
        turn.tool_calls.append(PastToolCall(CalledFunction(name, arguments), call_id, "function"))

    def add_result(self, call_id: str, parts: Mapping[str, ContentPart]) -> None:
        self.messages.append(Message("tool", tool_call_id=call_id))
        self._extend(self.messages[-1], parts)

    def _extend(self, last: Message, parts: Mapping[str, ContentPart]) -> None:
        last.content = content = last.parts
        for param, part in parts.items():
            if part.shown_text:
                self.part_params[len(self.messages) - 1, len(content)] = param
                content.append(part)

    def _turn(self, role: Speaker) -> Message:
        if not self.messages or self.messages[-1].role != role:
            self.messages.append(Message(role, []))
        return self.messages[-1]
