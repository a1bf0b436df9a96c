"""Families whose templates leave out, or get wrong, a part of calling tools."""

import json

import pytest

from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Chat, Request, SamplingParams, StructuredOutputs
from tests.llm_engine.text.families import (
    ASK,
    CALL_BEGIN,
    CALL_END,
    CALLS_BEGIN,
    CALLS_END,
    DSML,
    EOS,
    MARKERS,
    SEP,
    processor,
    trained_config,
    written,
)
from tests.support.text_models import CLOCK, WEATHER, read_tokens, smollm2_config

OSLO, ROME = ({"name": "get_weather", "arguments": {"city": city}} for city in ("Oslo", "Rome"))
TIME = {"name": "get_time", "arguments": {}}
PLAIN_TURNS = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}"
GRANITE = "Answer with <|tool_call|> followed by a JSON list. {{ tools | tojson }}" + PLAIN_TURNS
GRANITE_THINKING = "{% if thinking %}Use <think></think> and <response></response>.{% endif %}" + GRANITE


def calling(call, section=(CALLS_BEGIN, CALLS_END), writes="message.tool_calls", opens="true"):
    """A template without tools. It writes a turn's calls if `writes` holds, and their opener if `opens` does."""
    opener, closer = section
    calls = f"{{% if {opens} %}}{opener}{{% endif %}}{{% for call in message.tool_calls %}}{call}{{% endfor %}}{closer}"
    turn = "[{{ message.role }}{{ message.tool_call_id }}]{{ message.content }}"
    return f"{{% for message in messages %}}{turn}{{% if {writes} %}}{calls}{{% endif %}}{{% endfor %}}"


# Adding a string fails unless the arguments are one.
V3 = f"{CALL_BEGIN}function{SEP}{{{{ call.function.name }}}}\n```json\n{{{{ call.function.arguments + '' }}}}\n```{CALL_END}"  # noqa: E501
V31 = f"{CALL_BEGIN}{{{{ call.function.name }}}}{SEP}{{{{ call.function.arguments + '' }}}}{CALL_END}"


def turn(*calls, ids="abc"):
    """Calls, and their results in the other order."""
    sent = [{"id": each, "type": "function", "function": call} for each, call in zip(ids, calls, strict=False)]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": call["function"]["arguments"].get("city", "noon")}
        for call in sent
    ]
    return [{"role": "assistant", "tool_calls": sent}, *reversed(results)]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return trained_config(tmp_path_factory.mktemp("history"), MARKERS)


def answer_to(config, template, request, output):
    text = processor(config, template)
    return read_tokens(text, request, text.tokenize(output + "<|im_end|>"))[0]


def prompt(config, template, chat):
    text = processor(config, template)
    return text.detokenize(text.tokenize(chat))


@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("granite", GRANITE),
        ("lfm2", "List of tools: <|tool_list_start|>{{ tools | tojson }}" + PLAIN_TURNS),
        ("deepseek_v3", calling(V3)),
        ("deepseek_v3", calling(V3, writes="message.content is none")),
        ("deepseek_v3", calling(V3, opens="loop.index0 < 3")),
        ("deepseek_v31", calling(V31)),
    ],
    ids=["granite", "lfm2", "text arguments", "calls only without text", "one opener", "v31"],
)
def test_the_tools_and_each_past_call_are_shown_in_the_familys_own_format(config, family, template):
    first = [*ASK, *turn(OSLO)]
    before, after = (prompt(config, template, Chat(each, [WEATHER])) for each in (first, [*first, *turn(ROME)]))
    assert after.startswith(before)
    assert json.dumps(WEATHER["function"]["parameters"]) in after
    for call in (OSLO, ROME):
        assert f"[assistant]{written(family, [call])}[tool" in after
    choice = answer_to(config, template, Request(Chat(ASK, [WEATHER])), written(family, [ROME]))
    assert [json.loads(call.arguments) for call in choice.tool_calls] == [ROME["arguments"]]
    assert processor(config, template).notes == []


def test_a_distilled_model_that_lacks_deepseeks_tokens_gets_the_general_format():
    text = TextProcessor(smollm2_config(), calling(V3))
    assert ["general format" in note for note in text.notes] == [True]
    assert CALLS_BEGIN not in text.detokenize(text.tokenize(Chat([*ASK, *turn(OSLO)], [WEATHER])))


@pytest.mark.parametrize(
    ("call_id", "last"), [("{{ call.id }}", 2), ("functions.{{ call.function.name }}:{{ loop.index0 }}", 0)]
)
def test_kimi_sees_the_ids_that_it_would_have_written_whatever_the_client_sends(config, call_id, last):
    call = f"<|tool_call_begin|>{call_id}<|tool_call_argument_begin|>{{{{ call.function.arguments | tojson }}}}"
    section = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
    template = "{{ tools }}" + calling(call + "<|tool_call_end|>", section)
    shown = prompt(config, template, Chat([*ASK, *turn(OSLO, TIME), *turn(ROME)], [WEATHER, CLOCK]))
    assert written("kimi_k2", [OSLO, TIME]) in shown
    assert written("kimi_k2", [ROME]).replace(":0", f":{last}") in shown
    for result in ("get_weather:0]Oslo", "get_time:1]noon", f"get_weather:{last}]Rome"):
        assert f"[toolfunctions.{result}" in shown


def test_granite_may_spell_its_opener_without_bars_and_name_the_tool_last(marked):
    def output(*calls):
        return "<tool_call>" + json.dumps([dict(reversed(call.items())) for call in calls])

    one, two = Request(Chat(ASK, [WEATHER])), Request(Chat(ASK, [WEATHER, CLOCK]))
    for request, calls in ((one, [OSLO, ROME]), (two, [TIME, OSLO]), (Request(Chat(ASK, [CLOCK], "required")), [TIME])):
        assert marked.allows("granite", request, output(*calls))
        choice, _ = read_tokens(marked.text["granite"], request, [*marked.tokens(output(*calls)), EOS])
        assert [{"name": call.name, "arguments": json.loads(call.arguments)} for call in choice.tool_calls] == calls
    assert not marked.allows("granite", one, output(OSLO | {"arguments": {"town": 7}}))
    assert not marked.allows("granite", two, output(OSLO | {"name": "launch"}))


def test_deepseek_says_whether_a_value_is_a_string(marked):
    tool = {"name": "f", "parameters": {"properties": {key: {"type": ["string", "integer"]} for key in "ab"}}}
    request, arguments = Request(Chat(ASK, [{"type": "function", "function": tool}])), {"a": "7", "b": 7}
    output = written("deepseek_v32", [{"name": "f", "arguments": arguments}])
    assert f'"true">7</{DSML}' in output
    choice, _ = read_tokens(marked.text["deepseek_v32"], request, [*marked.tokens(output), EOS])
    assert json.loads(choice.tool_calls[0].arguments) == arguments


def test_enable_thinking_reaches_a_template_that_calls_it_thinking(config):
    asked = [{}, {"enable_thinking": True}, {"enable_thinking": True, "thinking": False}]
    prompts = [prompt(config, GRANITE_THINKING, Chat(ASK, template_kwargs=each)) for each in asked]
    assert ["<think>" in each for each in prompts] == [False, True, False]


@pytest.mark.parametrize(
    ("template", "output", "reasoning", "answer"),
    [
        (
            GRANITE_THINKING,
            "<think>Hm.</think><response>1 < 2</response> a</response>\n",
            "Hm.",
            "1 < 2</response> a",
        ),
        (GRANITE_THINKING, "<think>Hm.</think>\n<response>a <", "Hm.", "a <"),
        (GRANITE_THINKING, "<think>Hm.</think>a</response>", "Hm.", "a</response>"),
        (GRANITE_THINKING, "<response>a</response>", "", "<response>a</response>"),
        ("{{ messages }}<response></think>", "<response>a</response>", "", "<response>a</response>"),
        (
            "{{ messages }} Begin with 'Here is my thought process:'.",
            "Here is my thought process:\nHm.Here is my response:\nYes.",
            "Hm.",
            "Yes.",
        ),
    ],
)
def test_granites_reasoning_and_the_tags_around_its_answer_are_no_text(config, template, output, reasoning, answer):
    choice = answer_to(config, template, Request(Chat(ASK)), output)
    assert (choice.reasoning, choice.text) == (reasoning, answer)


def test_a_structured_answer_of_granite_keeps_every_character(config):
    request = Request(Chat(ASK), SamplingParams(structured_outputs=StructuredOutputs(choice=["<response>"])))
    assert answer_to(config, GRANITE_THINKING, request, "<think>Hm.</think><response>").text == "<response>"
