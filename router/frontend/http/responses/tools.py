"""The Responses API's tools, of each type and namespace, as the functions that the model is shown."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from llm_engine.text.grammar.schema import LARK_KEYWORD
from llm_engine.text.limits import check_depth
from llm_engine.text.messages import Function, Tool, ToolName
from router.frontend.http.body import required
from router.frontend.http.conversation import hosted_tool_error, join_texts

SEARCH_TOOL = "tool_search"  # This is the type of the tool that finds more tools, and the name that the model sees.
DEFAULT_NAMESPACE = "functions"  # A tool without a namespace is in this one.
CUSTOM_ARGUMENT = "input"  # A custom tool takes free text, which the model writes as this one argument.


class CustomFormat(Struct, omit_defaults=True):
    """The text that a custom tool takes. The model is shown the grammar, and its calls must match it."""

    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class CallableTool(Struct, omit_defaults=True):
    """A tool of the type `function`, `custom` or `tool_search`."""

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    execution: Literal["client", "server"] | None = None


class ResponseTool(CallableTool, omit_defaults=True):
    """One tool or, with the type `namespace`, a group of them."""

    tools: list[CallableTool] | None = None


class OfferedTool(NamedTuple):
    """A tool as the model is shown it, and the namespace, name and type that the client knows it by."""

    shown: Tool
    namespace: str | None
    name: str
    type: str

    @property
    def shown_name(self) -> str:
        return self.shown.function.name


def shown_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace and namespace != DEFAULT_NAMESPACE else name


def offered_tools(tools: Sequence[ResponseTool], param: str) -> Iterator[OfferedTool]:
    """Yield each tool of a list, which `param` names in an error."""
    for index, tool in enumerate(tools):
        if tool.type == "namespace":
            namespace = required(tool.name, f"{param}[{index}].name")
            for member_index, member in enumerate(tool.tools or ()):
                yield _offered(member, namespace, f"{param}[{index}].tools[{member_index}]")
        else:
            yield _offered(tool, None, f"{param}[{index}]")


def _offered(tool: CallableTool, namespace: str | None, param: str) -> OfferedTool:
    if tool.type == SEARCH_TOOL and tool.execution == "client":
        name = SEARCH_TOOL
    elif tool.type in ("function", "custom"):
        name = required(tool.name, f"{param}.name")
    else:
        raise hosted_tool_error(tool.type, f"{param}.type")
    check_depth(tool.parameters, "tools")  # The response repeats even a tool that the model is not shown.
    function = Function(shown_name(namespace, name), tool.description, tool.parameters, tool.strict)
    if tool.type == "custom":
        function.parameters, function.strict = _custom_parameters(tool.format), True
        if tool.format and tool.format.definition:
            rule = f"The {CUSTOM_ARGUMENT} must match this {tool.format.syntax} grammar:"
            function.description = join_texts((tool.description or "", rule, tool.format.definition))
    return OfferedTool(Tool("function", function), namespace, name, tool.type)


def _custom_parameters(custom_format: CustomFormat | None) -> dict[str, Any]:
    text = {"type": "string"}
    if custom_format and custom_format.syntax == "regex" and custom_format.definition:
        text["pattern"] = f"^(?:{custom_format.definition})$"
    properties = {CUSTOM_ARGUMENT: text}
    schema = {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT], "additionalProperties": False}
    if custom_format and custom_format.syntax == "lark" and custom_format.definition:
        schema[LARK_KEYWORD] = {CUSTOM_ARGUMENT: custom_format.definition}
    return schema
