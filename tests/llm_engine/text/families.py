"""How each model family writes calls, and a small template of its kind, independently of the product's formats."""

import json
from dataclasses import replace
from functools import cache
from unittest import mock

import tokenizers

from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar.matcher import GrammarCompiler, GrammarMatcher
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Chat
from llm_engine.text.template import ChatTemplate
from llm_engine.text.tokenizer import Tokenizer, tokenizer_json
from tests.support.text_models import allowed_ids, sentencepiece_config, smollm2_config, spelled_tokens

EOS = 2
ASK = [{"role": "user", "content": "weather?"}]
BAR, LOW = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
DSML = f"{BAR}DSML{BAR}"
CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEP = (
    f"<{BAR}tool{LOW}{words.replace(' ', LOW)}{BAR}>"
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
MARKERS = [
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<think>", "</think>", "<|other|>"),
    *("<function_calls>", "</function_calls>", "<|tool_call_start|>", "<|tool_call_end|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<|tool_call|>", "<TOOLCALL>", "</TOOLCALL>", "<minimax:tool_call>", "</minimax:tool_call>"),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>"),
    *(CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEP, DSML),
]

_JSON = '{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}'
_PYTHON = "{{ name }}({% for key, value in arguments.items() %}{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %})"  # noqa: E501
_XML = (
    "<tool_call>\n<function={{ name }}>\n{% for key, value in arguments.items() %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
_GLM = (
    "<tool_call>{{ name }}\n{% for key, value in arguments.items() %}<arg_key>{{ key }}</arg_key>\n"
    "<arg_value>{{ value if value is string else value | tojson }}</arg_value>\n{% endfor %}</tool_call>"
)
_GEMMA_VALUE = (
    '{% macro gemma(value) %}{% if value is string %}<|"|>{{ value }}<|"|>'
    "{% elif value is mapping %}{{ '{' }}{% for key, each in value.items() %}"
    "{{ key if key.isidentifier() else gemma(key) }}:{{ gemma(each) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif value is sequence %}[{% for each in value %}{{ gemma(each) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
)


def _invokes(section, prefix="", attribute=""):
    value = "{{ value if value is string else value | tojson }}"
    parameter = f'<{prefix}parameter name="{{{{ key }}}}"{attribute}>{value}</{prefix}parameter>\n'
    call = f'<{prefix}invoke name="{{{{ name }}}}">\n'
    call += f"{{% for key, value in arguments.items() %}}{parameter}{{% endfor %}}</{prefix}invoke>"
    return f"<{prefix}{section}>\n", call, "\n", f"{{{{ '\\n' }}}}</{prefix}{section}>"


_IS_STRING = ' string="{{ (value is string) | tojson }}"'
_KIMI = "<|tool_call_begin|>functions.{{ name }}:{{ loop.index0 }}<|tool_call_argument_begin|>{{ arguments | tojson }}"
_MINICPM = (
    '<function name="{{ name }}">{% for key, value in arguments.items() %}<param name="{{ key }}">'
    "{{ '<![CDATA[' + value + ']]>' if value is string and ('<' in value or '\\n' in value) else value }}"
    "</param>{% endfor %}</function>"
)
_FENCED = "{{ name }}\n```json\n{{ arguments | tojson }}\n```"
# What comes before the calls, each call, what is between two, and what comes after them.
SYNTAX = {
    "hermes": ("", f"<tool_call>\n{_JSON}\n</tool_call>", "\n", ""),
    "smollm2": ("<tool_call>[", _JSON, ", ", "]</tool_call>"),
    "mistral": ("[TOOL_CALLS] [", _JSON, ", ", "]"),
    "mistral_args": ("", "[TOOL_CALLS]{{ name }}[ARGS]{{ arguments | tojson }}", "", ""),
    "llama3_json": ("", _JSON.replace('"arguments"', '"parameters"'), "; ", ""),
    "qwen3_coder": ("", _XML, "\n", ""),
    "glm45": ("", _GLM, "\n", ""),
    "pythonic": ("[", _PYTHON, ", ", "]"),
    "lfm2": ("<|tool_call_start|>[", _PYTHON, ", ", "]<|tool_call_end|>"),
    "olmo3": ("<function_calls>", _PYTHON, "\n", "</function_calls>"),
    "gemma4": (_GEMMA_VALUE, "<|tool_call>call:{{ name }}{{ gemma(arguments) }}<tool_call|>", "", ""),
    "granite": ("<|tool_call|>[", _JSON, ", ", "]"),
    "nemotron_json": ("<TOOLCALL>[", _JSON, ", ", "]</TOOLCALL>"),
    "kimi_k2": ("<|tool_calls_section_begin|>", _KIMI + "<|tool_call_end|>", "", "<|tool_calls_section_end|>"),
    "deepseek_v3": (CALLS_BEGIN, f"{CALL_BEGIN}function{SEP}{_FENCED}{CALL_END}", "\n", CALLS_END),
    "deepseek_v31": (
        CALLS_BEGIN,
        CALL_BEGIN + "{{ name }}" + SEP + "{{ arguments | tojson }}" + CALL_END,
        "",
        CALLS_END,
    ),
    "deepseek_v32": _invokes("function_calls", DSML, _IS_STRING),
    "deepseek_v4": _invokes("tool_calls", DSML, _IS_STRING),
    "deepseek_v41": _invokes("calls", f"{DSML} ", _IS_STRING),
    "minimax_m2": _invokes("minimax:tool_call"),
    "minicpm5": ("", _MINICPM, "\n", ""),
    "openai": (
        "",
        "<|channel|>commentary to=functions.{{ name }} <|constrain|>json<|message|>{{ arguments | tojson }}",
        "<|end|><|start|>assistant",
        "",
    ),
}
# The others differ from one of these only in the names of their tags.
DISTINCT = [family for family in SYNTAX if family not in ("nemotron_json", "deepseek_v4", "deepseek_v41")]


def calls_template(family):
    """Jinja that writes `calls`, each of which has a name and arguments."""
    before, call, between, after = SYNTAX[family]
    named = "{% set name, arguments = call.name, call.arguments %}"
    separator = f"{{{{ {json.dumps(between)} if not loop.last }}}}"
    return f"{before}{{% for call in calls %}}{named}{call}{separator}{{% endfor %}}{after}"


@cache
def template(family):
    return ChatTemplate(calls_template(family), {})


def written(family, calls):
    """As the family's template teaches the model to write them."""
    return template(family).render(Chat([], template_kwargs={"calls": calls}), [], [])


def chat_template(family):
    """A template with tools and, through `opening`, reasoning."""
    turn = "{% set calls = (message.tool_calls or []) | map(attribute='function') | list %}"
    turn += (
        f"{{{{ message.role }}}}: {{{{ message.content }}}}{{% if calls %}}{calls_template(family)}{{% endif %}}</s>"
    )
    return (
        f"{{{{ tools | tojson }}}}{{% for message in messages %}}{turn}{{% endfor %}}{{# </think> #}}{{{{ opening }}}}"
    )


def trained_config(folder, markers):
    """SmolLM2's tokenizer, with these special tokens too."""
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json(smollm2_config()))
    tokenizer.add_special_tokens(list(map(tokenizers.AddedToken, markers)))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return replace(smollm2_config(), folder=str(folder), vocab_size=tokenizer.get_vocab_size())


_shared_tokenizer = cache(Tokenizer)


def processor(config, template):
    """A processor that loads its tokenizer only if no other has."""
    with mock.patch("llm_engine.text.processor.Tokenizer", _shared_tokenizer):
        return TextProcessor(config, template)


_prepared = {}


def prepared(text, request):
    """What a processor makes of a request, which is worked out once however many outputs are tried against it."""
    key = text, repr(request)
    if key not in _prepared:
        _prepared[key] = text.prepare(request)
    return _prepared[key]


class Model:
    """A tokenizer whose markers are special tokens, added tokens or spelled out, with a processor for each family."""

    def __init__(self, folder, kind):
        markers = {"special": (MARKERS, []), "added": ([], MARKERS), "spelled": ([], [])}[kind]
        self.config = sentencepiece_config(folder, None, *markers)
        self.compiler = GrammarCompiler(self.config)
        self.text = {family: processor(self.config, chat_template(family)) for family in SYNTAX}

    def tokens(self, output):
        return spelled_tokens(self.text["hermes"], output, MARKERS)

    def matcher(self, family, request):
        return GrammarMatcher(self.compiler, prepared(self.text[family], request).engine_request.sampling.grammar)

    def allows(self, family, request, output):
        """Whether the grammar takes each token of `output`, and then the end."""
        matcher = self.matcher(family, request)
        assert not matcher.is_fallback
        try:
            return EOS in allowed_ids(matcher, self.tokens(output))
        except RequestError:
            return False
