"""The writer of the Messages API."""

from collections.abc import Iterator

import msgspec

from router.frontend.http.blocks import Block, BlockWriter
from router.frontend.http.messages.errors import ANTHROPIC_ERRORS
from router.frontend.http.messages.shapes import (
    BlockDelta,
    BlockEvent,
    ContentBlock,
    MessageAnswer,
    MessageEvent,
    MessageUsage,
    Stop,
    StopReason,
    TextBlock,
    ThinkingBlock,
    ThinkingTokens,
    ToolUseBlock,
)
from router.frontend.http.streaming import named_event
from router.frontend.reply import ReplyStream

SIGNATURE = "dW5zaWduZWQ="  # This is "unsigned" in Base64.


class MessageWriter(BlockWriter):
    """The writer of /v1/messages."""

    keep_alive = named_event(MessageEvent("ping"))

    def __init__(self, reply: ReplyStream, model: str) -> None:
        super().__init__(reply)
        self._model = model

    def opening(self) -> bytes:
        return named_event(MessageEvent("message_start", self._message([], Stop())))

    def closing(self) -> bytes:
        # The usage is given again in full, because the cache hits may not have been known at the start.
        ending = MessageEvent("message_delta", delta=self._stop(), usage=self._usage())
        return named_event(ending) + named_event(MessageEvent("message_stop"))

    def failure(self, error: Exception) -> bytes:
        return named_event(ANTHROPIC_ERRORS.describe(error)[1])

    def _opened(self, block: Block) -> Iterator[BlockEvent]:
        yield BlockEvent("content_block_start", block.index, _content(block))

    def _extended(self, block: Block, piece: str) -> Iterator[BlockEvent]:
        if block.kind == "text":
            delta = BlockDelta("text_delta", text=piece)
        elif block.kind == "reasoning":
            delta = BlockDelta("thinking_delta", thinking=piece)
        else:
            delta = BlockDelta("input_json_delta", partial_json=piece)
        yield BlockEvent("content_block_delta", block.index, delta=delta)

    def _closed(self, block: Block) -> Iterator[BlockEvent]:
        if block.kind == "reasoning":
            signature = BlockDelta("signature_delta", signature=SIGNATURE)
            yield BlockEvent("content_block_delta", block.index, delta=signature)
        yield BlockEvent("content_block_stop", block.index)

    def _finish(self) -> MessageAnswer:
        return self._message(list(map(_content, self._blocks)), self._stop())

    def _message(self, content: list[ContentBlock], stop: Stop) -> MessageAnswer:
        message_id, ending = f"msg_{self._reply.id}", msgspec.structs.asdict(stop)
        return MessageAnswer(
            id=message_id,
            model=self._model,
            system_fingerprint=self._reply.system_fingerprint,
            content=content,
            usage=self._usage(),
            **ending,
        )

    def _stop(self) -> Stop:
        last, prompt = self._last_delta, self._reply.prompt(0)
        reason: StopReason = "end_turn"
        sequence = None
        if last.finish_reason == "length":
            allowed = prompt.engine_request.sampling.max_tokens
            lowered = allowed < (prompt.request.params.max_tokens or 0)
            reason = "model_context_window_exceeded" if lowered else "max_tokens"
        elif last.finish_reason == "tool_calls" and not last.call_is_cut:
            reason = "tool_use"
        elif isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        return Stop(stop_reason=reason, stop_sequence=sequence, route=self._reply.route(0))

    def _usage(self) -> MessageUsage:
        usage = self._reply.usage
        uncached_tokens, details = usage.prompt_tokens - usage.cached_tokens, ThinkingTokens(usage.reasoning_tokens)
        return MessageUsage(uncached_tokens, usage.cached_tokens, usage.completion_tokens, details)


def _content(block: Block) -> ContentBlock:
    """Return a block as it stands, which is empty when it has just been opened."""
    if block.kind == "text":
        return TextBlock(block.text)
    if block.kind == "reasoning":
        return ThinkingBlock(block.text, SIGNATURE if block.pieces else "")
    return ToolUseBlock(block.call_id, block.name, block.arguments)
