"""This table says how each model family writes a tool call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """Every format writes a call as a JSON object of a name and arguments. They differ in what surrounds it."""

    template_sign: str  # a template that holds this text teaches this format
    opener: str | None
    closer: str | None = None
    arguments_key: str = "arguments"
    listed: bool = False  # the calls follow one opener, as a JSON list
    bare: bool = False  # an answer may begin with a call that has no opener

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(marker for marker in (self.opener, self.closer) if marker)


TOOL_FORMATS = {
    "hermes": ToolFormat("<tool_call>", "<tool_call>", "</tool_call>"),
    "mistral": ToolFormat("[TOOL_CALLS]", "[TOOL_CALLS]", listed=True),
    "llama3_json": ToolFormat('"parameters": ', "<|python_tag|>", arguments_key="parameters", bare=True),
}
FORCED_FORMAT = ToolFormat("", None, bare=True)  # a grammar needs no markers, and so serves every family


def detect_tool_format(template: str) -> ToolFormat | None:
    """Return the format that a chat template teaches, or None if it is none of ours."""
    return next((form for form in TOOL_FORMATS.values() if form.template_sign in template), None)
