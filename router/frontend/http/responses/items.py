"""Items are the pieces of a conversation. A response's output has the same records as a request's input."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from llm_engine.text.limits import check_depth
from llm_engine.text.messages import ContentPart, ImageUrl
from router.frontend.http.body import required
from router.frontend.http.conversation import Conversation, join_texts
from router.frontend.http.responses.tools import (
    CUSTOM_ARGUMENT,
    SEARCH_TOOL,
    OfferedTool,
    ResponseTool,
    offered_tools,
    shown_name,
)

PACKED_PREFIX = "clusterctl.base64."
ItemType = Literal[
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "tool_search_call",
    "tool_search_output",
    "additional_tools",
    "agent_message",
    "item_reference",
]


class ItemPart(Struct, omit_defaults=True):
    """One piece of an item's content. An image has a data URL, or a URL of an allowed host. Other media is not kept."""

    type: Literal[
        "input_text",
        "output_text",
        "text",
        "refusal",
        "reasoning_text",
        "summary_text",
        "input_image",
        "input_audio",
        "input_file",
    ]
    text: str | None = None
    refusal: str | None = None
    annotations: list[Any] | UnsetType | None = UNSET
    logprobs: list[Any] | UnsetType | None = UNSET
    image_url: str | ImageUrl | None = None
    detail: str | None = None  # This changes nothing.

    def chat_part(self) -> ContentPart:
        if self.type == "input_image" or self.type == "input_audio" or self.type == "input_file":
            return ContentPart(self.type, image_url=self.image_url)
        return ContentPart("text", self.text or self.refusal or "")


class Item(Struct, omit_defaults=True):
    """An item, whose type says which fields it has. With no type it is a message or, with no role too, a reference."""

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
    arguments: str | dict[str, Any] | None = None  # A tool search has an object.
    input: str | None = None
    output: str | list[ItemPart] | None = None
    execution: str | None = None
    tools: list[ResponseTool] | None = None
    author: str | None = None  # This is the agent that sent an `agent_message`.

    @property
    def kind(self) -> ItemType:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    def check(self, param: str) -> None:
        """Refuse an item that lacks a field which its type needs."""
        for name in _REQUIRED_FIELDS.get(self.kind, ()):
            required(getattr(self, name), f"{param}.{name}")
        check_depth(self.arguments, f"{param}.arguments")


_REQUIRED_FIELDS = {
    "message": ("role",),
    "function_call": ("call_id", "name"),
    "custom_tool_call": ("call_id", "name"),
    "custom_tool_call_output": ("call_id",),
    "additional_tools": ("tools",),
    "item_reference": ("id",),
}


def pack_reasoning(text: str) -> str:
    """Return `encrypted_content`, which is all that some clients send back. It is encoded, and hides nothing."""
    return PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def forget_old_images(items: Sequence[Item], num_kept: int) -> None:
    """Drop the data of all images but the newest. They would be notes in any later prompt, and fill the store."""
    contents = [content for item in items for content in (item.content, item.output) if isinstance(content, list)]
    images = [part for content in contents for part in content if part.image_url]
    for part in images[: max(0, len(images) - num_kept)]:
        part.image_url = None


def read_items(instructions: str | None, items: Sequence[Item], num_stored: int = 0) -> Conversation:
    """Return the conversation that checked items hold. References must have been replaced by what they name.

    The first `num_stored` items come from a previous response, and the rest are the request's input.
    """
    conversation = Conversation()
    if instructions:
        conversation.add_parts("system", _parts(instructions, "instructions"))
    for index, item in enumerate(items, -num_stored):
        _add_item(conversation, item, f"input[{index}]")
    return conversation


def tools_in_items(items: Sequence[Item], num_stored: int) -> Iterator[OfferedTool]:
    """Yield the tools that items add to those of the request."""
    for index, item in enumerate(items, -num_stored):
        yield from offered_tools(item.tools or (), f"input[{index}].tools")


def _add_item(conversation: Conversation, item: Item, param: str) -> None:
    call_id, name = item.call_id or "", shown_name(item.namespace, item.name or "")
    match item.kind:
        case "message":
            role = item.role if item.role in ("user", "assistant") else "system"
            conversation.add_parts(role, _parts(item.content, f"{param}.content"))
        case "agent_message":
            sender = {f"{param}.author": ContentPart("text", f"From {item.author or 'another agent'}:")}
            conversation.add_parts("user", sender | _parts(item.content, f"{param}.content"))
        case "reasoning":
            conversation.add_reasoning(_text(item.content) or _unpack_reasoning(item) or _text(item.summary))
        case "function_call":
            conversation.add_call(call_id, name, item.arguments or "")
        case "custom_tool_call":
            conversation.add_call(call_id, name, {CUSTOM_ARGUMENT: item.input or ""})
        case "tool_search_call":
            conversation.add_call(call_id, SEARCH_TOOL, item.arguments or "")
        case "function_call_output" | "custom_tool_call_output":
            conversation.add_result(call_id, _parts(item.output, f"{param}.output"))
        case "tool_search_output":  # The model sees their definitions among its tools.
            names = ", ".join(tool.shown_name for tool in offered_tools(item.tools or (), f"{param}.tools"))
            result = f"You can now call these tools: {names}" if names else "No tool was found."
            conversation.add_result(call_id, _parts(result, param))


def _parts(content: str | list[ItemPart] | None, param: str) -> dict[str, ContentPart]:
    parts = [ItemPart("text", content)] if isinstance(content, str) else content or ()
    return {f"{param}[{index}]": part.chat_part() for index, part in enumerate(parts)}


def _text(content: str | list[ItemPart] | None) -> str:
    return content if isinstance(content, str) else join_texts(part.chat_part().shown_text for part in content or ())


def _unpack_reasoning(item: Item) -> str:
    """Return the reasoning that `pack_reasoning` packed. Another server's cannot be read, and is left out."""
    if item.encrypted_content and item.encrypted_content.startswith(PACKED_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(item.encrypted_content.removeprefix(PACKED_PREFIX)).decode()
    return ""
