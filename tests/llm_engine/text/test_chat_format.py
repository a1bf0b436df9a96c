import json

import pytest

from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Chat, Request
from tests.llm_engine.text.families import ASK, chat_template
from tests.support.text_models import CLOCK, WEATHER, read_tokens, smollm2_config

ALTERNATING = """{% for message in messages %}
{% if message.role != ["user", "assistant"][loop.index0 % 2] %}{{ raise_exception("roles must alternate") }}{% endif %}
<|im_start|>{{ message.content }}<|im_end|>{% endfor %}"""
FUSSY = """{% for tool in tools %}{{ tool.function.description + "" }}{% endfor %}
{% for message in messages if message.role != "user" %}
{% set calls = message.tool_calls or [] %}
{% set id = message.tool_call_id or calls[0].id %}
{% if calls | length > 1 or id | length != 9 or (message.content and message.thinking) %}{{ raise_exception("no") }}{% endif %}
{{ id }} {{ calls[0].function.arguments | tojson if calls else message.content }}
{% endfor %}"""  # noqa: E501


def turn(*arguments):
    calls = [
        {"id": f"call_{place}", "function": {"name": "get_weather", "arguments": each}}
        for place, each in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"result of {call['id']}"} for call in calls]
    return [{"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls}, *reversed(results)]


@pytest.mark.parametrize("template", [None, ALTERNATING], ids=["smollm2", "no system role"])
def test_a_template_without_tools_gets_the_general_format_and_each_prompt_extends_the_last(template):
    text, tools = TextProcessor(smollm2_config(), template), [WEATHER, CLOCK]
    first = [{"role": "system", "content": "Be brief."}, *ASK]
    before, after = (text.tokenize(Chat(each, tools)) for each in (first, [*first, *turn('{"city": "Oslo"}', "{}")]))
    assert after[: len(before)] == before
    for part in ("Be brief.", json.dumps(tools), '{"city": "Oslo"}', "result of call_0", "result of call_1"):
        assert part in text.detokenize(after)
    assert ["general format" in note for note in text.notes] == [True]

    output = text.tokenize('<tool_call>[{"name": "get_time", "arguments": {}}]</tool_call><|im_end|>')
    choice, _ = read_tokens(text, Request(Chat(first, tools)), output)
    assert ([call.name for call in choice.tool_calls], choice.text) == (["get_time"], "")


def test_an_unknown_format_is_said_at_start_and_not_taken_for_one_with_the_same_tags():
    template = "{{ tools }}{% for each in messages if each.tool_calls %}<tool_call>name<arg_key>{% endfor %}"
    assert ["unknown" in note for note in TextProcessor(smollm2_config(), template).notes] == [True]
    general = TextProcessor(smollm2_config(), template + "{{ messages }}", "general")
    assert "<tools>" in general.detokenize(general.tokenize(Chat(ASK, [CLOCK])))


def test_the_name_mistral_stands_for_both_of_its_formats():
    text = TextProcessor(smollm2_config(), chat_template("mistral_args"), "mistral")
    choice, _ = read_tokens(text, Request(Chat(ASK, [CLOCK])), text.tokenize("[TOOL_CALLS]get_time[ARGS]{}"))
    assert [call.name for call in choice.tool_calls] == ["get_time"]


def test_past_calls_are_rewritten_until_the_template_takes_them():
    text = TextProcessor(smollm2_config(), FUSSY)
    prompt = text.detokenize(text.tokenize(Chat([*ASK, *turn('{"city": "Os', "[1]", '{"a": 1}')], [CLOCK])))
    ids, contents = zip(*(line.split(" ", 1) for line in prompt.splitlines()), strict=True)
    assert list(map(json.loads, contents[::2])) == [
        {"invalid_arguments": '{"city": "Os'},
        {"invalid_arguments": "[1]"},
        {"a": 1},
    ]
    assert contents[1::2] == tuple(f"result of call_{place}" for place in range(3))
    assert (ids[::2], len(set(ids))) == (ids[1::2], 3)
