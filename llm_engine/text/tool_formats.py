"""How each model family writes a tool call, and the grammar that forces one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from llm_engine.text.messages import Function

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolFormat:
    """Every format writes a call as a JSON object of a name and arguments. They differ in what surrounds it."""

    template_sign: str  # a template that holds this text teaches this format
    opener: str
    closer: str | None = None
    bare: bool = False  # an answer may begin with a call that has no opener

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, self.closer) if self.closer else (self.opener,)


TOOL_FORMATS = {
    "hermes": ToolFormat("<tool_call>", "<tool_call>", "</tool_call>"),
    "mistral": ToolFormat("[TOOL_CALLS]", "[TOOL_CALLS]"),
    "llama3_json": ToolFormat('"parameters": ', "<|python_tag|>", bare=True),
}
FORCED_FORMAT = TOOL_FORMATS["llama3_json"]  # reads the bare objects that `forced_call_grammar` allows


def detect_tool_format(template: str) -> ToolFormat | None:
    return next((form for form in TOOL_FORMATS.values() if form.template_sign in template), None)


def forced_call_grammar(functions: Sequence[Function], several: bool) -> str:
    """In Lark. Each schema stays a document of its own, so that its `$ref`s keep their meaning."""
    rules = [
        'start: call ("\\n" call)*' if several else "start: call",
        "call: " + " | ".join(f"call_{place}" for place in range(len(functions))),
    ]
    for place, function in enumerate(functions):
        head = f'{{"name": {json.dumps(function.name)}, "arguments": '
        # Free white space would let a small model fill its whole answer with it.
        layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        schema = {"type": "object", **(function.parameters or NO_PARAMETERS), "x-guidance": layout}
        rules.append(f'call_{place}: {json.dumps(head)} arguments_{place} "}}"')
        rules.append(f"arguments_{place}: %json {json.dumps(schema)}")
    return "\n".join(rules)
