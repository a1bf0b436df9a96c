"""The request body of the Responses API, and its translation into a chat."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from llm_engine.spec.errors import RequestError
from llm_engine.text.limits import check_depth
from llm_engine.text.messages import FunctionName, NamedToolChoice, Tool, ToolChoice
from llm_engine.text.request import Chat, Request, StructuredOutputs
from router.frontend.http.body import GenerateBody, MaxTokens, allowed_tools, required
from router.frontend.http.conversation import hosted_tool_error
from router.frontend.http.responses.items import Item, read_items, tools_in_items
from router.frontend.http.responses.tools import SEARCH_TOOL, OfferedTool, ResponseTool, offered_tools, shown_name


class ToolReference(Struct, omit_defaults=True):
    """The name of one of the request's tools."""

    type: str
    name: str | None = None
    namespace: str | None = None

    def shown_name(self, param: str) -> str:
        if self.type == SEARCH_TOOL:
            return SEARCH_TOOL
        if self.type not in ("function", "custom"):
            raise hosted_tool_error(self.type, f"{param}.type")
        return shown_name(self.namespace, required(self.name, f"{param}.name"))


class ResponseToolChoice(ToolReference, omit_defaults=True):
    """The one tool to call or, with the type `allowed_tools`, the tools to choose from."""

    mode: Literal["auto", "required"] | None = None
    tools: list[ToolReference] | None = None


class TextFormat(Struct, omit_defaults=True):
    """The answer's format: plain text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct, omit_defaults=True):
    """The format of the answer. The verbosity is ignored."""

    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(Struct):
    """The reasoning effort. Reasoning is given in full, and never summarized."""

    effort: str | None = None


class ResponsesRequest(GenerateBody, kw_only=True):
    """A request to respond to some input, which may follow a stored response."""

    input: str | list[Item] = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: MaxTokens | None = None
    tools: Sequence[ResponseTool] = ()
    tool_choice: Literal["none", "auto", "required"] | ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Sequence[str] = ()
    chat_template_kwargs: dict[str, Any] | None = None
    # These do not change the answer. Input that is too long is refused, whatever `truncation` says.
    truncation: Literal["auto", "disabled"] = "disabled"
    max_tool_calls: int | None = None  # This counts only the calls of hosted tools.
    stream_options: dict[str, Any] | None = None

    def items(self) -> list[Item]:
        """Return the input as checked items."""
        if isinstance(self.input, str):
            return [Item("message", role="user", content=self.input)] if self.input else []
        for index, item in enumerate(self.input):
            item.check(f"input[{index}]")
        return self.input

    def requests(self, conversation: Sequence[Item]) -> list[Request]:
        """Return the request for `conversation`, which is the stored items and then the input."""
        if "message.output_text.logprobs" in self.include:
            message = "include: message.output_text.logprobs is not supported; use /v1/chat/completions for logprobs"
            raise RequestError("invalid_request", message, "include")
        check_depth(self.metadata, "metadata")  # The response repeats it.
        read = read_items(self.instructions, conversation, self._num_stored(conversation))
        if not read.messages:
            raise RequestError("invalid_request", "input is empty; send a text or at least one item", "input")
        chat = Chat(
            read.messages,
            *self._tools_and_choice(conversation),
            self.parallel_tool_calls,
            self.chat_template_kwargs or {},
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            part_params=read.part_params,
        )
        max_tokens = self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
        structured_outputs = self._structured_outputs(self._format(), "text.format")
        params = self._params(max_tokens=max_tokens, structured_outputs=structured_outputs)
        return [Request(chat, params, cache_salt=self.cache_salt, priority=self.priority, fit_max_tokens=True)]

    def all_tools(self, conversation: Sequence[Item]) -> list[OfferedTool]:
        """Return the request's tools, and then those that items add. A tool that comes again keeps its position."""
        added = {tool.shown_name: tool for tool in tools_in_items(conversation, self._num_stored(conversation))}
        listed = [added.pop(tool.shown_name, tool) for tool in offered_tools(self.tools, "tools")]
        return [*listed, *added.values()]

    def _num_stored(self, conversation: Sequence[Item]) -> int:
        return len(conversation) - len(self.items())

    def _tools_and_choice(self, conversation: Sequence[Item]) -> tuple[list[Tool], ToolChoice]:
        tools, choice = [tool.shown for tool in self.all_tools(conversation)], self.tool_choice
        if isinstance(choice, str):
            return tools, choice
        if choice.type == "allowed_tools":
            names = [tool.shown_name("tool_choice.tools") for tool in choice.tools or ()]
            return allowed_tools(tools, names), choice.mode or "auto"
        return tools, NamedToolChoice("function", FunctionName(choice.shown_name("tool_choice")))

    def _format(self) -> StructuredOutputs | None:
        text_format = self.text.format if self.text else None
        if text_format is None or text_format.type == "text":
            return None
        if text_format.type == "json_object":
            return StructuredOutputs(json_object=True)
        return StructuredOutputs(json=required(text_format.schema, "text.format.schema"))
