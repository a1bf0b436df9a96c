"""The tool formats, by the names that `--tool-call-parser` takes. The names are vLLM's where it has one."""

import re

from llm_engine.text.tools.format import ToolFormat
from llm_engine.text.tools.gemma4 import Gemma4
from llm_engine.text.tools.json_formats import Harmony, JsonObject, MistralArgs
from llm_engine.text.tools.pythonic import Pythonic
from llm_engine.text.tools.tagged_formats import Glm, QwenXml

_TAGS = ("<tool_call>", "</tool_call>")
_LLAMA = r'"name": "probe", "parameters": \{"key"'

TOOL_FORMATS: dict[str, ToolFormat] = {
    "qwen3_coder": QwenXml(r"<tool_call>\s*<function=probe>", *_TAGS),
    "glm45": Glm(r"<tool_call>probe\s*<arg_key>", *_TAGS),
    "hermes": JsonObject(r"<tool_call>\s*\{[^<]*value0", *_TAGS),
    "smollm2": JsonObject(r"<tool_call>\s*\[[^<]*value0", *_TAGS, listed=True, may_decline=True),
    "mistral": JsonObject(r"\[TOOL_CALLS\]\s*\[[^\]]*value0", "[TOOL_CALLS]", listed=True),
    "mistral_args": MistralArgs(r"\[TOOL_CALLS\]probe\[(CALL_ID|ARGS)\]", "[TOOL_CALLS]"),
    "llama3_json": JsonObject(_LLAMA, "<|python_tag|>", separator="; ", bare=True, arguments_key="parameters"),
    "olmo3": Pythonic(r"<function_calls>probe\(", "<function_calls>", "</function_calls>", separator="\n"),
    "lfm2": Pythonic(r"<\|tool_call_start\|>\[probe\(", "<|tool_call_start|>", "<|tool_call_end|>", listed=True),
    "pythonic": Pythonic(r"\[probe\(key=", "<|python_start|>", "<|python_end|>", listed=True, bare=True),
    "gemma4": Gemma4(r"<\|tool_call>call:probe\{", "<|tool_call>", "<tool_call|>"),
    "openai": Harmony(r"to=functions\.probe", "to="),
}
# The general format is taught by our own prompt. Its calls are SmolLM2's, whose template does not teach them.
GENERAL = "general"
GENERAL_FORMAT = TOOL_FORMATS["smollm2"]
# A grammar needs no markers, so this serves a family whose format we do not know.
FORCED_FORMAT = JsonObject("", separator="\n", bare=True)
# Some templates teach a format in their instructions, and write no past call. These regexes find their examples.
_TAUGHT = {"hermes": r"""<tool_call>\s*\{\s*["'](name|arguments)""", "smollm2": r"""<tool_call>\[\s*\{"name"""}


def detect_tool_format(rendered_probe: str) -> str | None:
    """Return the name of the format in which a template wrote the probe's call, or None if it is none of ours."""
    wrote_call = "value0" in rendered_probe
    signatures = {name: each.signature for name, each in TOOL_FORMATS.items()} if wrote_call else _TAUGHT
    return next((name for name, signature in signatures.items() if re.search(signature, rendered_probe)), None)
