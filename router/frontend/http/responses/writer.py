"""The writer of the Responses API."""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import count
from typing import Any

import msgspec

from llm_engine.spec.request_ids import new_id
from router.frontend.http.blocks import Block, BlockWriter
from router.frontend.http.errors import describe
from router.frontend.http.responses import shapes
from router.frontend.http.responses.items import Item, ItemPart, pack_reasoning
from router.frontend.http.responses.request import ReasoningOptions, ResponsesRequest, TextFormat, TextOptions
from router.frontend.http.responses.shapes import Response, ResponseEvent
from router.frontend.http.responses.store import item_id
from router.frontend.http.responses.tools import CUSTOM_ARGUMENT, SEARCH_TOOL
from router.frontend.http.streaming import named_event
from router.frontend.reply import ReplyStream


class ResponseWriter(BlockWriter):
    """The writer of /v1/responses. Each block is one item of the output.

    `store` stores the finished response, and tells whether it could.
    """

    def __init__(
        self,
        body: ResponsesRequest,
        store: Callable[[Response], Awaitable[bool]],
        reply: ReplyStream,
        model: str,
        conversation: Sequence[Item],
    ) -> None:
        super().__init__(reply)
        self._store = store
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self._tools = {tool.shown_name: tool for tool in body.all_tools(conversation)}
        self._sequence_numbers = count()
        self._item = Item()  # This is the item of the open block.
        sampling = reply.prompt(0).engine_request.sampling
        self._response = Response(
            id=f"resp_{reply.id}{new_id()}",  # A request's id is listed for others, and must not fetch its answer.
            created_at=int(time.time()),
            model=model,
            system_fingerprint=reply.system_fingerprint,
            instructions=body.instructions,
            previous_response_id=body.previous_response_id,
            store=body.store,
            max_output_tokens=body.max_output_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            tools=body.tools,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            text=body.text or TextOptions(TextFormat("text")),
            reasoning=body.reasoning or ReasoningOptions(),
            metadata=body.metadata or {},
        )

    def opening(self) -> bytes:
        return self._status_event("created") + self._status_event("in_progress")

    def closing(self) -> bytes:
        return self._status_event(self._finish().status)

    def failure(self, error: Exception) -> bytes:
        status, body = describe(error)
        detail, response = body.error, self._response
        response.status, response.error = "failed", shapes.ResponseError("server_error", detail.message)
        response.store = False
        # Codex gives up on an invalid prompt, and asks again after a server's error. Another answer may fit the schema.
        if status < 500 and detail.code != "grammar_failed":
            response.error.code = "rate_limit_exceeded" if status == 429 else "invalid_prompt"
        # OpenAI's SDKs raise on an event that has `error`, and other clients wait for `response.failed`.
        number = next(self._sequence_numbers)
        event = ResponseEvent("error", number, code=detail.code, message=detail.message, error=detail)
        return named_event(event) + self._status_event("failed")

    def _opened(self, block: Block) -> Iterator[ResponseEvent]:
        if block.kind == "text":
            prefix, item = "msg", Item("message", role="assistant", content=[])
        elif block.kind == "reasoning":
            prefix, item = "rs", Item("reasoning", content=[], summary=[])
        elif (tool := self._tools[block.name]).type == SEARCH_TOOL:
            prefix, item = "tsc", Item("tool_search_call", execution="client", arguments={})
        elif tool.type == "custom":
            prefix, item = "ctc", Item("custom_tool_call", name=tool.name, namespace=tool.namespace, input="")
        else:
            prefix, item = "fc", Item("function_call", name=tool.name, namespace=tool.namespace, arguments="")
        item.id = item_id(prefix, self._response.id, block.index)
        item.status, item.call_id = "in_progress", block.call_id or None
        self._item = item
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._item_event("content_part.added", block, part=_part(block))

    def _extended(self, block: Block, piece: str) -> Iterator[ResponseEvent]:
        if block.kind == "text":
            yield self._item_event("output_text.delta", block, delta=piece, logprobs=[])
        elif block.kind == "reasoning":
            yield self._item_event("reasoning_text.delta", block, delta=piece)
        elif self._item.type == "function_call":  # The other calls are known only once their JSON is whole.
            yield self._item_event("function_call_arguments.delta", block, delta=piece)

    def _closed(self, block: Block) -> Iterator[ResponseEvent]:
        text = block.text
        item = msgspec.structs.replace(self._item, status="incomplete" if block.cut_short else "completed")
        if item.type == "function_call":
            item.arguments = text
            yield self._item_event("function_call_arguments.done", block, name=item.name, arguments=text)
        elif item.type == "tool_search_call":
            item.arguments = block.arguments
        elif item.type == "custom_tool_call":
            item.input = str(block.arguments.get(CUSTOM_ARGUMENT, ""))
            yield self._item_event("custom_tool_call_input.delta", block, delta=item.input)
            yield self._item_event("custom_tool_call_input.done", block, input=item.input)
        else:
            item.content = [part := _part(block)]
            if block.kind == "text":
                yield self._item_event("output_text.done", block, text=text, logprobs=[])
            else:
                item.encrypted_content = pack_reasoning(text) if self._packs_reasoning else None
                yield self._item_event("reasoning_text.done", block, text=text)
            yield self._item_event("content_part.done", block, part=part)
        self._response.output.append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _finish(self) -> Response:
        response, usage = self._response, self._reply.usage
        response.status, response.route = "completed", self._reply.route(0)
        if self._last_delta.finish_reason == "length":
            response.status, response.incomplete_details = "incomplete", shapes.IncompleteDetails()
        response.usage = shapes.ResponseUsage(
            usage.prompt_tokens,
            shapes.InputTokensDetails(usage.cached_tokens),
            usage.completion_tokens,
            shapes.OutputTokensDetails(usage.reasoning_tokens),
            usage.prompt_tokens + usage.completion_tokens,
        )
        return response

    async def commit(self) -> None:
        if self._response.store:
            self._response.store = await self._store(self._finish())

    def _status_event(self, status: str) -> bytes:
        return named_event(self._event(status, response=self._response))

    def _event(self, name: str, /, **fields: Any) -> ResponseEvent:
        return ResponseEvent(f"response.{name}", next(self._sequence_numbers), **fields)

    def _item_event(self, name: str, block: Block, /, **fields: Any) -> ResponseEvent:
        content_index = None if block.kind == "call" else 0
        return self._event(name, output_index=block.index, item_id=self._item.id, content_index=content_index, **fields)


def _part(block: Block) -> ItemPart:
    if block.kind == "text":
        return ItemPart("output_text", block.text, annotations=[], logprobs=[])
    return ItemPart("reasoning_text", block.text)
