"""Small templates that refuse or leave out the same turns as those of the families that they are named for."""

# Every template begins with this. As in Mistral's, neither calls nor results count when roles must alternate.
_SHARED = """\
{% set system = messages[0].content if messages[0].role == "system" else none %}
{% set turns = messages if system is none else messages[1:] %}
{% macro calls(turn) %}
{% for call in turn.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{% endmacro %}
{% macro check_alternation() %}
{% for turn in turns if turn.role != "tool" and not turn.tool_calls %}
    {% if turn.role != loop.cycle("user", "assistant") %}{{ raise_exception("roles must alternate") }}{% endif %}
{% endfor %}
{% endmacro %}
"""

# It skips a later system message, writes a turn's first call alone, and names a result after the last call.
# It takes the text beside a call for reasoning, which it leaves out once an answer follows.
GPT_OSS = """\
<developer>{{ system or "" }}{{ tools | tojson }}
{% set open = namespace(call=none) %}
{% for turn in turns %}
    {% if turn.tool_calls %}
        {% if turn.content and turn.thinking %}{{ raise_exception("content or thinking, not both") }}{% endif %}
        {% set open.call = turn.tool_calls[0].function %}
        {% set answers = turns[loop.index:] | selectattr("role", "eq", "assistant") | rejectattr("tool_calls") | list %}
<assistant>{{ "" if answers else turn.content or turn.thinking }}<tool_call>{{ open.call | tojson }}</tool_call>
    {% elif turn.role == "tool" %}
        {% if not open.call %}{{ raise_exception("a result needs a call") }}{% endif %}
<{{ open.call.name }}>{{ turn.content }}
    {% elif turn.role != "system" %}
        {% if turn.role == "assistant" %}{% set open.call = none %}{% endif %}
<{{ turn.role }}>{{ turn.content }}
    {% endif %}
{% endfor %}
<assistant>"""

# It needs a question, takes a system message only at the start, and knows three efforts.
QWEN3_5 = """\
{% if "user" not in turns | map(attribute="role") %}{{ raise_exception("there is no question") }}{% endif %}
{% if "system" in turns | map(attribute="role") %}{{ raise_exception("a system message must come first") }}{% endif %}
{% if enable_thinking is not false %}
    {% set effort = reasoning_effort | default("xhigh") %}
    {% if effort not in ("low", "medium", "xhigh") %}{{ raise_exception("unknown effort") }}{% endif %}
<effort>{{ effort }}
{% endif %}
<system>{{ tools | tojson }}{{ system or "" }}
{% for turn in turns %}
<{{ turn.role }}>{{ turn.content }}{{ calls(turn) }}
{% endfor %}
<assistant>"""

# It has no tools, and the system prompt opens the first turn.
GEMMA3 = """\
{% for turn in turns %}
    {% if turn.role != loop.cycle("user", "assistant") %}{{ raise_exception("roles must alternate") }}{% endif %}
<{{ turn.role }}>{{ system ~ " " if system and loop.first else "" }}{{ turn.content }}
{% endfor %}
<assistant>"""

GEMMA2 = """{% if messages[0].role == "system" %}{{ raise_exception("there is no system role") }}{% endif %}""" + GEMMA3

# It writes only the results that stand straight after calls, and those before their turn's text.
GEMMA4 = """\
{{ tools | tojson }}
{% for turn in messages if turn.role != "tool" %}
<{{ turn.role }}>{{ calls(turn) }}
    {% set scan = namespace(open=false) %}
    {% for other in messages %}
        {% if other.role != "tool" %}{% set scan.open = other is sameas turn and turn.tool_calls %}
        {% elif scan.open %}<tool>{{ other.content }}{% endif %}
    {% endfor %}
{{ turn.content }}
{% endfor %}"""

MINISTRAL3 = """\
{{ check_alternation() -}}
<system>{{ system or "" }}{{ tools | tojson }}
{% for turn in turns %}
    {% if turn.role == "assistant" and not (turn.content or turn.tool_calls) %}{{ raise_exception("empty") }}{% endif %}
<{{ turn.role }}>{{ turn.content }}{{ calls(turn) }}
{% endfor %}"""

# It writes the system prompt only into a final turn of the user's, and no text beside calls.
MISTRAL_NEMO = """\
{{ check_alternation() -}}
{{ tools | tojson }}
{% for turn in turns %}
    {% set ids = [turn.tool_call_id] if turn.role == "tool" else (turn.tool_calls or []) | map(attribute="id") %}
    {% if ids | map("length") | reject("eq", 9) | list %}{{ raise_exception("an id has nine characters") }}{% endif %}
    {% set opening = system ~ "\\n\\n" if system and loop.last and turn.role == "user" else "" %}
<{{ turn.role }}>{{ opening }}{{ "" if turn.tool_calls else turn.content }}{{ calls(turn) }}
{% endfor %}"""

# It teaches a format for calls, but writes no past one.
SMOLLM3 = """\
{{ tools | tojson }} Call them so: <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call> {{ system or "" }}
{% for turn in turns if turn.role != "system" %}
<{{ turn.role }}>{{ turn.content }}
{% endfor %}
<assistant>"""

_OWN = {
    "gpt-oss": GPT_OSS,
    "qwen3.5": QWEN3_5,
    "gemma2": GEMMA2,
    "gemma3": GEMMA3,
    "gemma4": GEMMA4,
    "ministral3": MINISTRAL3,
    "mistral-nemo": MISTRAL_NEMO,
    "smollm3": SMOLLM3,
}
TEMPLATES = {family: _SHARED + source for family, source in _OWN.items()}
