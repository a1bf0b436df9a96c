"""OpenAI's chat messages and tools: their shapes, and the plain values that a chat template expects of them."""

import json
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from llm_engine.frontend.limits import check_depth, too_deep
from llm_engine.spec.errors import RequestError

PART_SEPARATOR = "\n"
ToolName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:-]+$(?!\n)", max_length=128)]


class TextPart(Struct):
    type: Literal["text"]
    text: str


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastToolCall(Struct):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None


class Message(Struct):
    """Other fields are let through, since clients send back whole the messages that they were given."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[PastToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Function(Struct, forbid_unknown_fields=True):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class FunctionName(Struct):
    name: str


class NamedToolChoice(Struct):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Literal["none", "auto", "required"] | NamedToolChoice


def shaped(value: object, shape: Any, param: str) -> Any:
    """`value` as the records of `shape`, whether it came as those or as plain JSON."""
    try:
        return msgspec.convert(value, shape, from_attributes=True)
    except msgspec.ValidationError as error:
        raise misshapen(error, param) from None


def misshapen(error: msgspec.ValidationError, root: str = "") -> RequestError:
    """Names the field at fault, which msgspec gives only within its message."""
    problem, _, place = str(error).partition(" - at ")
    path = root + place.rpartition("`$")[2].rstrip("`")
    if field := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem, re.DOTALL):
        path += f".{field[2]}"
        remedy = "use structured_outputs" if field[2].startswith("guided_") else "check its spelling, or leave it out"
        problem = f"this parameter is not supported; {remedy}" if "unknown" in field[1] else "this is required"
    param = path.lstrip(".")[:200]
    return RequestError("invalid_request", f"{param or 'the request'}: {problem[:200]}", param or None)


def template_message(message: Message, param: str) -> dict[str, Any]:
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
    function = tool.function
    check_depth(function.parameters, "tools")
    fields = {"name": function.name, "description": function.description, "parameters": function.parameters}
    return {"type": "function", "function": _present(fields)}


def _template_call(call: PastToolCall, param: str) -> dict[str, Any]:
    # OpenAI's arguments are JSON text, but templates write them with `tojson`.
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except RecursionError:
            raise too_deep(param) from None
        except ValueError as error:
            raise RequestError("invalid_request", f"{param}: the arguments are not JSON ({error})", param) from None
    check_depth(arguments, param)
    function = {"name": call.function.name, "arguments": arguments}
    return _present({"id": call.id, "type": "function", "function": function})


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    """Templates test whether a key is there, and would print a None."""
    return {name: value for name, value in fields.items() if value is not None}
