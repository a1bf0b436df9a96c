"""The bodies and the events that clients of the Messages API receive."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from router.route import Route

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]


class TextBlock(Struct, tag="text"):
    """Text of the answer."""

    text: str


class ThinkingBlock(Struct, tag="thinking"):
    """The model's reasoning. Clients need a signature to keep the block, but it proves nothing."""

    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    """A tool call."""

    id: str
    name: str
    input: dict[str, Any]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingTokens(Struct):
    """The number of output tokens up to the end of the reasoning."""

    thinking_tokens: int


class MessageUsage(Struct):
    """Token counts. The prompt is `input_tokens` and `cache_read_input_tokens` together."""

    input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens
    cache_creation_input_tokens: int = 0


class Stop(Struct, kw_only=True):
    """Why the answer ended, and where it ran."""

    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    route: Route | UnsetType = UNSET


class MessageAnswer(Stop, kw_only=True):
    """The assistant's turn."""

    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    system_fingerprint: str
    content: list[ContentBlock]
    usage: MessageUsage


class BlockDelta(Struct):
    """An addition to a block. It has the one field that goes with its type."""

    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: str | UnsetType = UNSET
    thinking: str | UnsetType = UNSET
    signature: str | UnsetType = UNSET
    partial_json: str | UnsetType = UNSET


class MessageEvent(Struct):
    """An event that begins or ends the message, or only keeps the connection alive."""

    type: Literal["message_start", "message_delta", "message_stop", "ping"]
    message: MessageAnswer | UnsetType = UNSET
    delta: Stop | UnsetType = UNSET
    usage: MessageUsage | UnsetType = UNSET


class BlockEvent(Struct):
    """An event that begins, extends or ends one block."""

    type: Literal["content_block_start", "content_block_delta", "content_block_stop"]
    index: int
    content_block: ContentBlock | UnsetType = UNSET
    delta: BlockDelta | UnsetType = UNSET


class TokenCount(Struct):
    """The number of tokens in a prompt."""

    input_tokens: int
