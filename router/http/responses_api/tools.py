"""This module shows the Responses API's function tools, custom tools and namespaces to the model as functions."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from llm_engine.frontend.limits import check_depth
from llm_engine.frontend.messages import Function, Tool, ToolName
from router.http.conversation import hosted_tool, joined, required

CUSTOM_ARGUMENT = "input"  # A custom tool takes free text, which the model writes as this one argument.
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}


class CustomFormat(Struct, omit_defaults=True):
    """This describes the text that a custom tool takes. The model is shown the grammar, which is not enforced."""

    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class CallableTool(Struct, omit_defaults=True):
    """This offers the model a tool of the type `function` or `custom`."""

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat | None = None


class ResponseTool(CallableTool, omit_defaults=True):
    """This offers one tool or, with the type `namespace`, a group of them."""

    tools: list[CallableTool] | None = None


class OfferedTool(NamedTuple):
    """This is a tool as the model sees it, with what the client knows it by."""

    shown: Tool
    namespace: str | None
    name: str
    custom: bool


def shown_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def offered_tools(tools: Sequence[ResponseTool]) -> Iterator[OfferedTool]:
    for place, tool in enumerate(tools):
        if tool.type == "namespace":
            namespace = required(tool.name, f"tools[{place}].name")
            for inner, member in enumerate(tool.tools or ()):
                yield _offered(member, namespace, f"tools[{place}].tools[{inner}]")
        else:
            yield _offered(tool, None, f"tools[{place}]")


def _offered(tool: CallableTool, namespace: str | None, param: str) -> OfferedTool:
    if tool.type not in ("function", "custom"):
        raise hosted_tool(tool.type, f"{param}.type")
    name = required(tool.name, f"{param}.name")
    check_depth(tool.parameters, "tools")  # The response repeats even a tool that the model is not shown.
    function = Function(shown_name(namespace, name), tool.description, tool.parameters, tool.strict)
    if tool.type == "custom":
        function.parameters, function.strict = CUSTOM_PARAMETERS, True
        if tool.format and tool.format.definition:
            rule = f"The {CUSTOM_ARGUMENT} must match this {tool.format.syntax} grammar:"
            function.description = joined((tool.description or "", rule, tool.format.definition))
    return OfferedTool(Tool("function", function), namespace, name, tool.type == "custom")
