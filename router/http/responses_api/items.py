"""Items are the pieces of a conversation. A response's output has the same records as a request's input."""

import base64
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, json

from llm_engine.frontend.messages import Message
from router.http.conversation import Conversation, joined, required
from router.http.responses_api.tools import CUSTOM_ARGUMENT, shown_name

PACKED_PREFIX = "clusterctl.base64."
ItemType = Literal[
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "item_reference",
]


class ItemPart(Struct, omit_defaults=True):
    """This is one piece of an item's text."""

    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str | None = None
    refusal: str | None = None
    annotations: list[Any] | UnsetType | None = UNSET
    logprobs: list[Any] | UnsetType | None = UNSET


class Item(Struct, omit_defaults=True):
    """An item's type says which fields it has. One without a type is a message or, without a role too, a reference."""

    type: ItemType | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[ItemPart] | None = None

    @property
    def kind(self) -> ItemType:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    def check(self, param: str) -> None:
        """Refuse an item that lacks a field which its type needs."""
        for name in _NEEDED.get(self.kind, ()):
            required(getattr(self, name), f"{param}.{name}")


_NEEDED = {
    "message": ("role",),
    "function_call": ("call_id", "name"),
    "custom_tool_call": ("call_id", "name"),
    "function_call_output": ("call_id",),
    "custom_tool_call_output": ("call_id",),
    "item_reference": ("id",),
}


def pack_reasoning(text: str) -> str:
    """Return `encrypted_content`, which is all that some clients send back. It is encoded, and hides nothing."""
    return PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def chat_messages(instructions: str | None, items: Iterable[Item]) -> list[Message]:
    """Return the conversation that checked items hold. References must have been replaced by what they name."""
    conversation = Conversation()
    if instructions:
        conversation.add_text("system", instructions)
    for item in items:
        call_id = item.call_id or ""
        if item.kind == "message":
            conversation.add_text(item.role if item.role in ("user", "assistant") else "system", _text(item.content))
        elif item.kind == "reasoning":
            conversation.add_reasoning(_text(item.content) or _unpacked(item) or _text(item.summary))
        elif item.kind in ("function_call", "custom_tool_call"):
            custom = item.kind == "custom_tool_call"
            arguments = json.encode({CUSTOM_ARGUMENT: item.input or ""}).decode() if custom else item.arguments
            conversation.add_call(call_id, shown_name(item.namespace, item.name or ""), arguments or "")
        else:
            conversation.add_result(call_id, _text(item.output))
    return conversation.messages


def _text(content: str | list[ItemPart] | None) -> str:
    return content if isinstance(content, str) else joined(part.text or part.refusal or "" for part in content or ())


def _unpacked(item: Item) -> str:
    """Return the reasoning that `pack_reasoning` packed. Another server's cannot be read, and is left out."""
    if item.encrypted_content and item.encrypted_content.startswith(PACKED_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(item.encrypted_content.removeprefix(PACKED_PREFIX)).decode()
    return ""
