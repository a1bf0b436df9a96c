"""This module defines OpenAI's chat messages and tools, and turns them into the values that a chat template expects."""

import json
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from llm_engine.frontend.limits import check_depth, too_deep
from llm_engine.spec.errors import RequestError

PART_SEPARATOR = "\n"
ToolName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:-]+$(?!\n)", max_length=128)]


class ThinkingPart(Struct):
    """This is one piece of a thinking part, as Mistral's clients divide it."""

    text: str = ""


class ContentPart(Struct):
    """This is one part of a message's content: text, or what a client has kept of the assistant's earlier turn."""

    type: Literal["text", "input_text", "output_text", "refusal", "thinking", "reasoning", "redacted_thinking"]
    text: str = ""
    refusal: str | None = None
    thinking: str | list[ThinkingPart] | None = None
    reasoning: str | None = None

    @property
    def is_reasoning(self) -> bool:
        return self.type in ("thinking", "reasoning", "redacted_thinking")

    @property
    def words(self) -> str:
        """Return the part's text, under whichever name its client gave it."""
        thinking = "".join(part.text for part in self.thinking) if isinstance(self.thinking, list) else self.thinking
        return self.text or self.refusal or thinking or self.reasoning or ""


class CalledFunction(Struct):
    """This names the function of an earlier tool call, with its arguments as JSON text or as an object."""

    name: str
    arguments: str | dict[str, Any] | None = None


class PastToolCall(Struct):
    """This is a tool call that the assistant made in an earlier turn."""

    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None


class Message(Struct):
    """This is one turn of a conversation. Unknown fields are ignored, since clients send back whole messages."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[PastToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    function_call: CalledFunction | None = None  # This and the role `function` are the legacy forms of tool use.

    def __post_init__(self) -> None:
        """Bring the forms that clients send down to one, so that nothing later has to know the others."""
        if isinstance(self.content, list):
            thoughts = [part.words for part in self.content if part.is_reasoning and part.words]
            self.reasoning = self.reasoning or PART_SEPARATOR.join(thoughts) or None
            self.content = [ContentPart("text", part.words) for part in self.content if not part.is_reasoning]
        if self.refusal and not self.content:
            self.content = self.refusal
        if self.function_call and not self.tool_calls:
            self.tool_calls = [PastToolCall(self.function_call)]
        if self.role in ("tool", "function"):
            self.role, self.content = "tool", self.content or ""


class Function(Struct):
    """This describes a function that the model may call. With `strict`, a grammar enforces its parameters."""

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    """This offers the model one function."""

    type: Literal["function"]
    function: Function


class FunctionName(Struct):
    """This names one of the request's functions."""

    name: str


class NamedToolChoice(Struct):
    """This tool choice makes the model call the named function."""

    type: Literal["function"]
    function: FunctionName


ToolChoice = Literal["none", "auto", "required"] | NamedToolChoice


def convert(value: object, shape: Any, param: str) -> Any:
    """Return `value` as the records of `shape`, whether it came as those or as plain JSON. Raise RequestError."""
    try:
        return msgspec.convert(value, shape, from_attributes=True)
    except msgspec.ValidationError as error:
        raise validation_error(error, param) from None


def validation_error(error: msgspec.ValidationError, root: str = "") -> RequestError:
    """Return a refusal that names the field at fault, which msgspec gives only within its message."""
    problem, _, place = str(error).partition(" - at ")
    path = root + place.rpartition("`$")[2].rstrip("`")
    if field := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem, re.DOTALL):
        path += f".{field[2]}"
        unknown = "this parameter is not supported; check its spelling, or leave it out"
        problem = unknown if "unknown" in field[1] else "this is required"
    elif value := re.fullmatch(r"Invalid enum value (.*)", problem, re.DOTALL):
        problem = f"{value[1]:.150} is not supported"
    param = path.lstrip(".")[:200]
    return RequestError("invalid_request", f"{param or 'the request'}: {problem[:200]}", param or None)


def template_message(message: Message, param: str) -> dict[str, Any]:
    """Return a message as the dict that chat templates read. `param` names it in an error."""
    content = message.content
    if isinstance(content, list):
        content = PART_SEPARATOR.join(part.text for part in content)
    if content is None and message.role != "assistant":
        raise RequestError("invalid_request", f"{param} has no content", f"{param}.content")
    reasoning = message.reasoning or message.reasoning_content
    fields = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content or "",
        "name": message.name,
        "tool_calls": [_template_call(call, f"{param}.tool_calls") for call in message.tool_calls or ()] or None,
        "tool_call_id": message.tool_call_id,
        # Templates know a message's reasoning by these three names.
        **dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning),
    }
    return _present(fields)


def template_tool(tool: Tool) -> dict[str, Any]:
    """Return a tool as the dict that chat templates read."""
    function = tool.function
    check_depth(function.parameters, "tools")
    fields = {"name": function.name, "description": function.description, "parameters": function.parameters}
    return {"type": "function", "function": _present(fields)}


def _template_call(call: PastToolCall, param: str) -> dict[str, Any]:
    # OpenAI's arguments are JSON text, but templates write them with `tojson`.
    arguments = call.function.arguments or {}
    if isinstance(text := arguments, str):
        try:
            arguments = json.loads(text) or {}
        except RecursionError:
            raise too_deep(param) from None
        except ValueError:
            pass
        # A model may have been cut off, or have written no object. It is shown what it wrote, and the chat goes on.
        if not isinstance(arguments, dict):
            arguments = {"invalid_arguments": text}
    check_depth(arguments, param)
    function = {"name": call.function.name, "arguments": arguments}
    return _present({"id": call.id, "type": "function", "function": function})


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop the fields that are None, because templates test whether a key is there and would print a None."""
    return {name: value for name, value in fields.items() if value is not None}
