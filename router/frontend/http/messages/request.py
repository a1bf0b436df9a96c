"""The request body of the Messages API, and its translation into a chat."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from llm_engine.text.messages import ContentPart, Function, FunctionName, NamedToolChoice, Tool, ToolChoice, ToolName
from llm_engine.text.request import Chat, Request, StructuredOutputs
from router.frontend.http.body import GenerateBody, required
from router.frontend.http.conversation import Conversation, hosted_tool_error

# Claude Code begins its system prompt with this line. It changes between requests, so no prefix would ever hit.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class SourceParam(Struct):
    """An image's PNG, JPEG, WebP or GIF file, in base64 or at a URL of an allowed host. A document's is not read."""

    type: str = ""
    data: str = ""
    url: str = ""

    @property
    def image_url(self) -> str:
        return f"data:;base64,{self.data}" if self.data else self.url


class TextBlockParam(Struct):
    """A piece of the system prompt or of a tool's result."""

    type: Literal["text", "tool_reference", "image", "document"]
    text: str = ""
    tool_name: str = ""
    source: SourceParam | None = None


class BlockParam(Struct):
    """One block of a turn. Its type says which fields it has. A thinking block's signature is not checked."""

    type: Literal["text", "image", "document", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[TextBlockParam] | None = None
    is_error: bool | None = None
    source: SourceParam | None = None


class MessageParam(Struct):
    """One turn of a conversation."""

    role: Literal["user", "assistant", "system"]
    content: str | list[BlockParam]


class ToolParam(Struct):
    """A tool that the model may call, and that the client runs."""

    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoiceParam(Struct):
    """Whether the model may, must or must not use a tool."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingParam(Struct):
    """Whether a reasoning model thinks, and for how many tokens at most."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class OutputFormat(Struct):
    """The JSON schema that the answer must fit."""

    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    """The format of the answer, and the reasoning effort."""

    format: OutputFormat | None = None
    effort: str | None = None


class MessagesRequest(GenerateBody, kw_only=True):
    """A request for the next turn of a conversation, or to continue a last turn that is the assistant's."""

    messages: list[MessageParam]
    system: str | list[TextBlockParam] = ""
    tools: Sequence[ToolParam] = ()
    tool_choice: ToolChoiceParam | None = None
    stop_sequences: Sequence[str] = ()
    thinking: ThinkingParam | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # This is the earlier name of `output_config.format`.
    chat_template_kwargs: dict[str, Any] | None = None
    # These do not change the answer.
    cache_control: dict[str, Any] | None = None
    context_management: dict[str, Any] | None = None

    def requests(self) -> list[Request]:
        output_format = (self.output_config and self.output_config.format) or self.output_format
        native = StructuredOutputs(json=output_format.schema) if output_format else None
        structured_outputs = self._structured_outputs(native, "output_config.format")
        overrides: dict[str, Any] = {"stop": self.stop_sequences or self.stop, "structured_outputs": structured_outputs}
        if self.thinking and self.thinking.budget_tokens is not None:
            overrides["thinking_token_budget"] = self.thinking.budget_tokens
        params = self._params(**overrides)
        return [Request(self.chat(), params, cache_salt=self.cache_salt, priority=self.priority, fit_max_tokens=True)]

    def chat(self) -> Chat:
        conversation = Conversation()
        system = _parts(self.system, "system")
        for part in system.values():
            part.text = BILLING_LINE.sub("", part.text)
        if any(part.shown_text for part in system.values()):
            conversation.add_parts("system", system)
        for index, message in enumerate(self.messages):
            _add_turn(conversation, message, f"messages[{index}]")
        messages = conversation.messages
        continues = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        if continues and not messages[-1].content:
            continues, messages = False, messages[:-1]
        # As on Anthropic's own servers, a model thinks only if it is asked to.
        thinks = self.thinking is not None and self.thinking.type != "disabled"
        return Chat(
            messages,
            [_tool(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)],
            self._tool_choice(),
            parallel_tool_calls=not (self.tool_choice and self.tool_choice.disable_parallel_tool_use),
            template_kwargs={"enable_thinking": thinks, **(self.chat_template_kwargs or {})},
            add_generation_prompt=not continues,
            continue_final_message=continues,
            reasoning_effort=self.output_config.effort if self.output_config else None,
            part_params=conversation.part_params,
        )

    def _tool_choice(self) -> ToolChoice | None:
        choice = self.tool_choice
        if choice is None:
            return None
        if choice.type == "tool":
            return NamedToolChoice("function", FunctionName(required(choice.name, "tool_choice.name")))
        return "required" if choice.type == "any" else choice.type


def _parts(content: str | list[TextBlockParam], param: str) -> dict[str, ContentPart]:
    blocks = [TextBlockParam("text", content)] if isinstance(content, str) else content
    return {f"{param}[{index}]": _part(block, f"{param}[{index}]") for index, block in enumerate(blocks)}


def _add_turn(conversation: Conversation, message: MessageParam, param: str) -> None:
    blocks = [BlockParam("text", message.content)] if isinstance(message.content, str) else message.content
    named = [(f"{param}.content[{index}]", block) for index, block in enumerate(blocks)]
    for is_content, run in groupby(named, lambda each: each[1].type in ("text", "image", "document")):
        if is_content:
            conversation.add_parts(message.role, {path: _part(block, path) for path, block in run})
        else:
            for path, block in run:
                _add_block(conversation, block, path)


def _part(block: BlockParam | TextBlockParam, param: str) -> ContentPart:
    if block.type == "image":
        return ContentPart("image", image_url=block.source.image_url if block.source else None)
    if block.type == "document":
        return ContentPart("document")
    if block.type == "tool_reference":
        return ContentPart("text", block.tool_name)
    return ContentPart("text", required(block.text, f"{param}.text"))


def _add_block(conversation: Conversation, block: BlockParam, param: str) -> None:
    if block.type == "thinking":
        conversation.add_reasoning(block.thinking or "")
    elif block.type == "tool_use":
        call_id, name = required(block.id, f"{param}.id"), required(block.name, f"{param}.name")
        conversation.add_call(call_id, name, block.input or {})
    elif block.type == "tool_result":
        parts = _parts(block.content or "", f"{param}.content")
        first = next(iter(parts.values()))
        if block.is_error and first.type == "text":
            first.text = f"Error: {first.text}"
        elif block.is_error:
            parts = {f"{param}.is_error": ContentPart("text", "Error:")} | parts
        conversation.add_result(required(block.tool_use_id, f"{param}.tool_use_id"), parts)


def _tool(tool: ToolParam, param: str) -> Tool:
    if tool.type and tool.type != "custom":
        raise hosted_tool_error(tool.type, f"{param}.type")
    name, schema = required(tool.name, f"{param}.name"), required(tool.input_schema, f"{param}.input_schema")
    return Tool("function", Function(name, tool.description, schema, tool.strict))
