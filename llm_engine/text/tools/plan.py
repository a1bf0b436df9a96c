"""Which calls an answer may or must hold, given the request's tools and tool choice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llm_engine.spec.errors import RequestError
from llm_engine.text.messages import Function, NamedToolChoice, Tool, ToolChoice, convert
from llm_engine.text.request import Chat
from llm_engine.text.tools.format import Openings, Schemas, ToolFormat
from llm_engine.text.tools.registry import FORCED_FORMAT

_OTHER_KEYS = {"additionalProperties", "patternProperties", "propertyNames", "$ref", "allOf", "anyOf", "oneOf"}


@dataclass(frozen=True)
class ToolPlan:
    """The calls that the grammar allows, and that the tool call parser looks for."""

    format: ToolFormat
    schemas: Schemas  # of the tools that may be called
    parallel: bool  # whether more than one call is allowed
    required: bool = False
    strict: frozenset[str] = frozenset()  # The schemas of these tools may not be replaced by any object.

    @property
    def openings(self) -> Openings:
        return self.format.openings(self.schemas)


def plan_tools(chat: Chat, tools: Sequence[Tool], native: ToolFormat | None, structured: bool) -> ToolPlan | None:
    """Return the plan, or None if the answer can hold no call. `native` is the model's own format, if it is known."""
    choice = convert(chat.tool_choice, ToolChoice | None, "tool_choice") or "auto"
    functions = [tool.function for tool in tools]
    if len({function.name for function in functions}) < len(functions):
        raise RequestError("invalid_request", "two tools have the same name", "tools")
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if choice == "auto" and native is None and not structured:
        raise _bad_choice("this model's way of calling tools is unknown; set --tool-call-parser, or require a call")
    parallel = chat.parallel_tool_calls
    if isinstance(choice, NamedToolChoice):
        functions = [function for function in functions if function.name == choice.function.name]
        parallel = False
    if not functions:
        raise _bad_choice("tool_choice asks for a tool that is not in tools")
    schemas = {function.name: _schema(function) for function in functions}
    strict = frozenset(function.name for function in functions if function.strict)
    return ToolPlan(native or FORCED_FORMAT, schemas, parallel, required=choice != "auto", strict=strict)


def _schema(function: Function) -> dict[str, Any]:
    """Return the schema of a function's arguments. One that lists its parameters takes no others unless it says so."""
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    known, required = schema.get("properties"), schema.get("required", [])
    listed = isinstance(known, dict) and isinstance(required, list) and all(str(key) in known for key in required)
    return schema | {"additionalProperties": False} if listed and not schema.keys() & _OTHER_KEYS else schema


def _bad_choice(message: str) -> RequestError:
    return RequestError("invalid_request", message, "tool_choice")
