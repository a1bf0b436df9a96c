"""This module decides, from a request's tools and tool choice, how calls are parsed and what grammar enforces them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from llm_engine.frontend import reasoning
from llm_engine.frontend.grammar.build import build_grammar, json_rule
from llm_engine.frontend.grammar.structure import Structure
from llm_engine.frontend.messages import Function, NamedToolChoice, Tool, ToolChoice, convert
from llm_engine.frontend.request import Chat
from llm_engine.frontend.tokenizer import Tokenizer
from llm_engine.frontend.tool_formats import FORCED_FORMAT, ToolFormat
from llm_engine.spec.errors import RequestError

NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
ANY_TEXT = "(?s:.*)"


@dataclass(frozen=True)
class ToolPlan:
    """A plan tells the tool call parser what to look for, and holds the grammar if there is one."""

    format: ToolFormat
    names: frozenset[str]
    several: bool  # whether calls after the first are reported
    grammar: str | None = None  # of the whole answer


def plan_tools(
    chat: Chat, tools: Sequence[Tool], form: ToolFormat | None, structure: Structure | None, tokenizer: Tokenizer
) -> ToolPlan | None:
    """Return the plan, or None if the answer can hold no call. `form` is the model's own format, if it is known."""
    choice = convert(chat.tool_choice, ToolChoice | None, "tool_choice") or "auto"
    functions = [tool.function for tool in tools]
    names = frozenset(function.name for function in functions)
    if len(names) < len(functions):
        raise RequestError("invalid_request", "two tools have the same name", "tools")
    if choice == "none" or (choice == "auto" and not functions):
        return None
    several = chat.parallel_tool_calls and not isinstance(choice, NamedToolChoice)
    if choice == "auto" and structure is None:
        if form is None:
            raise _bad_choice("this model's way of calling tools is unknown; set --tool-call-parser, or require a call")
        if not any(function.strict for function in functions):
            return ToolPlan(form, names, several)
        # The schema of a tool that is not strict need not be one that a grammar can enforce.
        held = [each if each.strict else Function(each.name, parameters={"type": "object"}) for each in functions]
        rules = _free_answer_rules(form, tokenizer, several) + _call_rules(held, form)
        return ToolPlan(form, names, several, build_grammar("lark", "\n".join(rules)))

    if isinstance(choice, NamedToolChoice):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions:
        raise _bad_choice("tool_choice asks for a tool that is not in tools")
    start = 'start: call ("\\n" call)*' if several else "start: call"
    if choice == "auto" and structure is not None:
        if structure.kind != "json_schema":
            raise _bad_choice(f"a {structure.kind} output cannot be told from a tool call; set tool_choice to none")
        start += f" | answer\nanswer: {json_rule(structure.value)}"
    rules = [start, *_call_rules(functions, FORCED_FORMAT)]
    return ToolPlan(FORCED_FORMAT, names, several, build_grammar("lark", "\n".join(rules)))


def _bad_choice(message: str) -> RequestError:
    return RequestError("invalid_request", message, "tool_choice")


def _call_rules(functions: Sequence[Function], form: ToolFormat) -> list[str]:
    """Return Lark rules for `call`. Each schema stays a document of its own, so its `$ref`s keep their meaning."""
    rules = ["call: " + " | ".join(f"call_{place}" for place in range(len(functions)))]
    for place, function in enumerate(functions):
        head = f'{{"name": "{function.name}", "{form.arguments_key}": '
        rules.append(f'call_{place}: {json.dumps(head)} arguments_{place} "}}"')
        rules.append(f"arguments_{place}: {json_rule({'type': 'object', **(function.parameters or NO_PARAMETERS)})}")
    return rules


def _free_answer_rules(form: ToolFormat, tokenizer: Tokenizer, several: bool) -> list[str]:
    """Return Lark rules that allow any text and then, once the model begins a call, only valid calls."""

    def as_token(marker: str) -> list[str]:
        token_id = tokenizer.token_id(marker)
        return [] if token_id is None else [f"<[{token_id}]>"]

    def written(marker: str) -> str:
        return "(" + " | ".join([json.dumps(marker), *as_token(marker)]) + ")"

    assert form.opener
    call = f'"\\n"? call "\\n"? {written(form.closer)}' if form.closer else "call"
    between = f'"\\n"? {written(form.opener)}' if form.closer else '", "' if form.listed else '"; "'
    calls = f"{call} ({between} {call})*" if several else call
    if form.listed:
        calls = f'" "? "[" {calls} "]"'
    # Text cannot hold a marker that is a token of its own. One that is spelled out ends it, being lazy.
    opened = " | ".join(["spelled", *(f"TEXT {token}" for token in as_token(form.opener))])
    thought = " | ".join(as_token(reasoning.OPEN) + as_token(reasoning.CLOSE))
    text = rf"(?:\s*[^\s{{]{ANY_TEXT})?" if form.bare else ANY_TEXT
    thoughts = f"(TEXT ({thought}))* " if thought else ""
    return [
        f"start: {thoughts}(TEXT | ({opened}) calls)" + (" | calls" if form.bare else ""),
        f"calls: {calls}",
        f"TEXT: /{text}/",
        f"spelled[lazy]: /{text}{re.escape(form.opener)}/",
    ]
