"""The tool formats, by the names that `--tool-call-parser` takes. The names are vLLM's where it has one."""

import re

from llm_engine.text.tools.format import ToolFormat
from llm_engine.text.tools.gemma4 import Gemma4
from llm_engine.text.tools.json_formats import Granite, Harmony, JsonObject, MistralArgs
from llm_engine.text.tools.pythonic import Pythonic
from llm_engine.text.tools.sections import DeepSeekV3, DeepSeekV31, Kimi, deepseek_token
from llm_engine.text.tools.tagged_formats import DSML, Dsml, Glm, Invokes, MiniCpm, QwenXml, SpacedDsml

_TAGS = ("<tool_call>", "</tool_call>")
_LLAMA = r'"name": "probe", "parameters": \{"key"'
_DEEPSEEK = (deepseek_token("tool calls begin"), deepseek_token("tool calls end"))
_DEEPSEEK_SEPARATOR = deepseek_token("tool sep")
_KIMI = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")


def _invokes(kind: type[Invokes], section: str) -> Invokes:
    return kind(rf'<{section}>\s*{kind.before_name}probe"', f"<{section}>", f"</{section}>")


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
    "granite": Granite(r"<\|tool_call\|>\s*\[[^<]*value0", "<|tool_call|>", listed=True),
    "nemotron_json": JsonObject(r"<TOOLCALL>\s*\[[^<]*value0", "<TOOLCALL>", "</TOOLCALL>", listed=True),
    "kimi_k2": Kimi(r"<\|tool_call_argument_begin\|>[^<]*value0", *_KIMI),
    "deepseek_v3": DeepSeekV3(f"{_DEEPSEEK_SEPARATOR}probe", *_DEEPSEEK),
    "deepseek_v31": DeepSeekV31(f"probe{_DEEPSEEK_SEPARATOR}", *_DEEPSEEK),
    "deepseek_v32": _invokes(Dsml, f"{DSML}function_calls"),
    "deepseek_v4": _invokes(Dsml, f"{DSML}tool_calls"),
    "deepseek_v41": _invokes(SpacedDsml, f"{DSML} calls"),
    "minimax_m2": _invokes(Invokes, "minimax:tool_call"),
    "minicpm5": MiniCpm(r'<function name="probe">\s*<param name=', '<function name="', "</function>"),
    "openai": Harmony(r"to=functions\.probe", "to="),
}
# The general format is taught by our own prompt. Its calls are SmolLM2's, whose template does not teach them.
GENERAL = "general"
GENERAL_FORMAT = TOOL_FORMATS["smollm2"]
# A grammar needs no markers, so this serves a family whose format we do not know.
FORCED_FORMAT = JsonObject("", separator="\n", bare=True)
# Some templates write no past call. These regexes find the example in their instructions, or another sign of a format.
_SIGNS = {
    "hermes": r"""<tool_call>\s*\{\s*["'](name|arguments)""",
    "smollm2": r"""<tool_call>\[\s*\{"name""",
    "granite": r"<\|tool_call\|> followed by a JSON list",
    "lfm2": r"List of tools: (<\|tool_list_start\|>)?\[",
    "kimi_k2": re.escape(_KIMI[0]),
    "deepseek_v3": f"(?s){_DEEPSEEK_SEPARATOR}.{{,60}}```json",
}


def detect_tool_format(rendered_probe: str, template_source: str) -> str | None:
    """Return the name of the format in which a template wrote the probe's call, or None if it is none of ours."""
    if "value0" in rendered_probe:
        return next((name for name, each in TOOL_FORMATS.items() if re.search(each.signature, rendered_probe)), None)
    texts = (rendered_probe, template_source)
    return next((name for text in texts for name, sign in _SIGNS.items() if re.search(sign, text)), None)
