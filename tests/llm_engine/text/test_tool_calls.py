import json
import random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar.build import Grammar
from llm_engine.text.grammar.matcher import GrammarMatcher
from llm_engine.text.grammar.validation import validator
from llm_engine.text.processor import TextProcessor
from llm_engine.text.reasoning import ChannelParser
from llm_engine.text.request import Chat, Request, SamplingParams, StructuredOutputs
from llm_engine.text.result import CompletionOutput
from llm_engine.text.tools.parser import ToolCallParser
from llm_engine.text.tools.plan import ToolPlan
from llm_engine.text.tools.registry import TOOL_FORMATS
from tests.llm_engine.text.families import ASK, DISTINCT, EOS, MARKERS, SYNTAX, chat_template, written
from tests.support.text_models import CLOCK, WEATHER, allowed_ids, read_tokens, sentencepiece_config, smollm2_config

quick = settings(max_examples=200, derandomize=True, deadline=None)
OSLO, BAD = {"name": "get_weather", "arguments": {"city": "Oslo"}}, {"name": "get_weather", "arguments": {"town": 7}}
TIME = {"name": "get_time", "arguments": {}}
TRIP = {
    "type": "object",
    "properties": {
        "note": {"type": ["string", "null"], "maxLength": 4},
        "code": {"type": "string", "minLength": 1, "maxLength": 3},
        "days": {"type": "integer", "minimum": 0, "maximum": 99},
        "by": {"$ref": "#/$defs/Way"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Way"}, "maxItems": 2},
        "urgent": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    },
    "required": ["code", "by"],
    "$defs": {"Way": {"enum": ["rail", "by air/sea", "7"]}},
}
TRIP_TOOL = {"type": "function", "function": {"name": "plan.trip", "parameters": TRIP}}
ANY = {"properties": {"text": {"type": "string"}, "data": {"type": ["array", "object", "integer", "null"]}}}

tricky = ['"', "'", "\\", "{", "}", "]", ")", ",", ":", "=", "é", "\n", "7", "name", *MARKERS[:7]]
tricky_text = st.lists(st.sampled_from(tricky)).map("".join)
json_values = st.recursive(
    st.none() | st.integers(),
    lambda inner: st.lists(inner | tricky_text, max_size=3) | st.dictionaries(tricky_text, inner, max_size=3),
    max_leaves=5,
)


def answer(family, text):
    return "<|channel|>final<|message|>" * (family == "openai") + text


def split(family, text, size=1, several=True):
    schemas = {"get_weather": ANY, "get_time": {}, "plan.trip": TRIP}
    parser, choice = ToolCallParser(ToolPlan(TOOL_FORMATS[family], schemas, several)), CompletionOutput(0)
    channels = ChannelParser()
    for start in range(0, len(text), size):
        piece, last = text[start : start + size], start + size >= len(text)
        plain, calls = parser.parse(channels.parse(piece, last)[1] if family == "openai" else piece, last)
        choice.add(CompletionOutput(0, [], plain, tool_calls=calls))
    return choice.text, [(call.name, call.arguments) for call in choice.tool_calls]


def test_every_format_is_tested():
    assert set(SYNTAX) == set(TOOL_FORMATS)


@quick
@given(
    st.sampled_from(list(SYNTAX)),
    st.lists(st.fixed_dictionaries({}, optional={"text": tricky_text, "data": json_values}), min_size=1, max_size=3),
    st.integers(1, 9),
)
def test_calls_are_read_back_as_written_however_the_text_is_cut(family, arguments, size):
    arguments = arguments[:1] if family == "openai" else arguments
    text, found = split(
        family, written(family, [{"name": "get_weather", "arguments": each} for each in arguments]), size
    )
    assert text == ""
    assert [(name, json.loads(each)) for name, each in found] == [("get_weather", each) for each in arguments]


@quick
@given(st.sampled_from(list(SYNTAX)), st.lists(tricky_text | st.sampled_from(" \n[")).map("".join), st.integers(1, 9))
def test_text_without_a_call_is_left_as_it_is(family, text, size):
    assert split(family, answer(family, text), size) == (text, [])


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("hermes", f"I'll look.\n{written('hermes', [TIME])}\nDone.", ("I'll look.\nDone.", [("get_time", "{}")])),
        ("hermes", '<tool_call>{"name": "get_time"}</tool_call>', ("", [("get_time", "{}")])),
        ("hermes", '<tool_call>{\n "arguments": {"a": 1},\n "name": "get_time"\n}', ("", [("get_time", '{"a": 1}')])),
        ("hermes", '<tool_call>{"name": "get_weather", "arguments": {"ci', ("", [("get_weather", '{"ci')])),
        ("hermes", '<tool_call>{"name": "launch", "arguments": {}}</tool_call>', None),
        ("hermes", json.dumps(OSLO), None),
        ("smollm2", "<tool_call>[]</tool_call>No need.", ("No need.", [])),
        ("smollm2", "Use <tool_call>[] for none.", None),
        ("mistral", '[TOOL_CALLS][{"name": "get_time", "arguments": {}, "id": "x"}]', ("", [("get_time", "{}")])),
        ("mistral_args", "[TOOL_CALLS]get_time[CALL_ID]a1b2c3d4e[ARGS]{}", ("", [("get_time", "{}")])),
        ("llama3_json", '<|python_tag|>{"name": "get_time", "parameters": {}}', ("", [("get_time", "{}")])),
        ("llama3_json", f"Write {json.dumps(OSLO)}", None),
        ("llama3_json", '{"city": "Oslo", "name": "get_time"}', None),
        (
            "pythonic",
            "[get_time(a='it\\'s', b=(True, None))]",
            ("", [("get_time", '{"a": "it\'s", "b": [true, null]}')]),
        ),
        ("gemma4", "<|tool_call>call:get_time{a:[None,true]}", ("", [("get_time", '{"a": [null, true]}')])),
        ("gemma4", "<|tool_call>call:get_time{a:[}<tool_call|>", ("}<tool_call|>", [("get_time", '{"a": [')])),
        ("pythonic", "[1] is a citation", None),
        (
            "openai",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.get_time<|channel|>commentary "
            "json<|message|>{}<|call|>",
            ("Wait.", [("get_time", "{}")]),
        ),
    ],
)
def test_calls_among_text(family, text, expected):
    assert split(family, text) == (expected or (text, []))


def test_xml_values_take_the_type_that_the_schema_gives():
    texts = {"note": "None", "code": "007", "days": "7", "by": "7", "stops": '["rail"]', "urgent": "True"}
    _, [(_, arguments)] = split("qwen3_coder", written("qwen3_coder", [{"name": "plan.trip", "arguments": texts}]))
    assert json.loads(arguments) == {
        "note": None,
        "code": "007",
        "days": 7,
        "by": "7",
        "stops": ["rail"],
        "urgent": True,
    }


def test_only_the_first_call_is_reported_without_parallel_calls():
    assert split("hermes", written("hermes", [TIME, OSLO]), several=False) == ("", [("get_time", "{}")])


@pytest.mark.parametrize("family", SYNTAX)
def test_the_format_is_found_from_the_template_and_its_calls_stream(marked, family):
    calls = [OSLO] if family == "openai" else [OSLO, TIME]  # A call ends gpt-oss's turn.
    text, output = marked.text[family], [*marked.tokens(written(family, calls)), EOS]
    choice, deltas = read_tokens(text, Request(Chat(ASK, [WEATHER, CLOCK])), output)
    assert [{"name": call.name, "arguments": json.loads(call.arguments)} for call in choice.tool_calls] == calls
    assert (choice.text, choice.finish_reason, text.notes) == ("", "tool_calls", [])
    assert sum(bool(delta.tool_calls) for delta in deltas) >= 5
    assert len({call.id for call in choice.tool_calls}) == len(calls)
    plain, _ = read_tokens(text, Request(Chat(ASK, [WEATHER, CLOCK], "none")), output)
    assert (plain.tool_calls, plain.finish_reason) == ([], "stop")


@pytest.mark.parametrize("family", SYNTAX)
def test_text_is_free_but_a_call_that_has_begun_obeys_its_schema(marked, family):
    request = Request(Chat(ASK, [WEATHER, CLOCK]))
    for text in ("", "It {rains}.\n", '{"name": "Alice"}', "[1] says<|other|>so"):
        assert marked.allows(family, request, answer(family, text)), text
    assert marked.allows(family, request, written(family, [OSLO]))
    assert marked.allows(family, request, written(family, [OSLO, TIME])) == (family != "openai")
    assert not marked.allows(family, request, written(family, [BAD]))
    unknown = written(family, [{"name": "launch", "arguments": {}}])
    form = TOOL_FORMATS[family]
    assert marked.allows(family, request, unknown) == (form.bare or not form.before_name)  # There it is text.
    mention = answer(family, f"It could write {unknown} one day.")
    assert marked.allows(family, request, mention)
    assert read_tokens(marked.text[family], request, [*marked.tokens(mention), EOS])[0].tool_calls == []
    single = Request(Chat(ASK, [WEATHER, CLOCK], parallel_tool_calls=False))
    assert marked.allows(family, single, written(family, [OSLO]))
    assert not marked.allows(family, single, written(family, [OSLO, TIME]))


@pytest.mark.parametrize("family", DISTINCT)
def test_whatever_a_model_writes_when_a_call_is_required_is_a_valid_call(marked, family):
    request, chance = (
        Request(Chat(ASK, [TRIP_TOOL], "required"), SamplingParams(thinking_token_budget=2)),
        random.Random(0),
    )
    for _ in range(4):
        matcher, output = marked.matcher(family, request), []
        while output[-1:] != [EOS]:
            output.append(chance.choice(allowed_ids(matcher, output[-1:])))
        choice, _ = read_tokens(marked.text[family], request, output)
        assert (choice.text, choice.finish_reason) == ("", "tool_calls")
        for call in choice.tool_calls:
            jsonschema.validate(json.loads(call.arguments), TRIP)


@pytest.mark.parametrize("family", SYNTAX)
def test_a_tool_choice_allows_only_what_it_asks_for(marked, family):
    def allowed(choice, **params):
        request = Request(Chat(ASK, [WEATHER, CLOCK], choice), SamplingParams(**params))
        texts = [answer(family, text) for text in ("hello", "[1]", '{"nap": 1}')]
        outputs = [*texts, *(written(family, [call]) for call in (TIME, OSLO, BAD))]
        return [marked.allows(family, request, output) for output in outputs]

    assert allowed("required") == [0, 0, 0, 1, 1, 0]
    assert allowed({"type": "function", "function": {"name": "get_time"}}) == [0, 0, 0, 1, 0, 0]
    schema = {"type": ["array", "object"], "additionalProperties": {"type": "integer"}}
    assert allowed("auto", structured_outputs=StructuredOutputs(json=schema)) == [0, 1, 1, 1, 1, 0]


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "pythonic"])
def test_a_tool_whose_schema_cannot_be_enforced_takes_any_arguments_unless_it_is_strict(marked, family):
    function = {"name": "get_weather", "parameters": {"properties": {"city": {"type": "array", "$ref": "other.json"}}}}
    function["parameters"]["properties"]["days"] = {"type": "array", "items": {"$ref": "other.json"}}
    matcher = marked.matcher(family, Request(Chat(ASK, [{"type": "function", "function": function}])))
    assert EOS in allowed_ids(matcher, marked.tokens(written(family, [BAD])))
    strict = Request(Chat(ASK, [{"type": "function", "function": function | {"strict": True}}]))
    (schema,) = Grammar.decode(marked.text[family].prepare(strict).engine_request.sampling.grammar).schemas.values()
    with pytest.raises(RequestError, match=r"other\.json"):
        validator("get_weather", schema)


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (Chat(ASK, [], "required"), "not in tools"),
        (Chat(ASK, [CLOCK], {"type": "function", "function": {"name": "get_weather"}}), "not in tools"),
        (Chat(ASK, [CLOCK, CLOCK]), "same name"),
        (Chat(ASK, [CLOCK], "sometimes"), "tool_choice"),
        (Chat(ASK, [{"type": "function", "function": {"name": 'a"b'}}]), r"tools\[0\].function.name"),
        (Chat(ASK, [{"type": "function", "function": {"name": "a\n"}}]), r"tools\[0\].function.name"),
        (Chat(ASK, [CLOCK]), "--tool-call-parser"),
    ],
)
def test_tools_that_cannot_work_are_refused(tmp_path, chat, message):
    text = TextProcessor(sentencepiece_config(tmp_path, "{{ tools }}{{ messages }}"))
    with pytest.raises(RequestError, match=message):
        text.prepare(Request(chat))


def test_gemma_4_thinks_in_its_channel_and_then_calls(marked):
    text = TextProcessor(marked.config, chat_template("gemma4").replace("</think>", "<channel|>"))
    request = Request(Chat(ASK, [WEATHER], "required"))
    call = '<|tool_call>call:get_weather{city:<|"|>"Oslo"<|"|>}<tool_call|>'
    tokens = marked.tokens(f"<|channel>thought\nHm.<channel|>{call}")
    matcher = GrammarMatcher(marked.compiler, text.prepare(request).engine_request.sampling.grammar)
    assert EOS in allowed_ids(matcher, tokens)
    choice, _ = read_tokens(text, request, [*tokens, EOS])
    assert (choice.reasoning, choice.text) == ("Hm.", "")
    assert [(each.name, json.loads(each.arguments)) for each in choice.tool_calls] == [
        ("get_weather", {"city": '"Oslo"'})
    ]


def test_gemma_4_follows_a_schema_that_refers_to_itself(marked):
    node = {"properties": {"Size": {"type": "integer"}, "kids": {"type": "array", "items": {"$ref": "#/$defs/Node"}}}}
    node |= {"type": "object", "required": ["Size"]}
    tool = {"type": "function", "function": {"name": "grow", "parameters": node | {"$defs": {"Node": node}}}}

    def allows(leaf):
        arguments = {"Size": 1, "kids": [{"Size": 2, "kids": []}, leaf]}
        call = written("gemma4", [{"name": "grow", "arguments": arguments}])
        return marked.allows("gemma4", Request(Chat(ASK, [tool])), call)

    assert [allows(leaf) for leaf in ({"Size": 3}, {"Size": "3"}, {})] == [True, False, False]


@pytest.mark.parametrize("family", ["glm45", "qwen3_coder", "smollm2"])
def test_the_format_is_told_from_the_rendered_call_and_not_from_the_instructions(family):
    taught = 'Write <tool_call>{function-name}</tool_call>, and never <tool_call>{"name": "f"}</tool_call>.'
    text, request = TextProcessor(smollm2_config(), taught + chat_template(family)), Request(Chat(ASK, [CLOCK]))
    assert text.prepare(request).tools.format == TOOL_FORMATS[family]


def test_a_template_that_writes_no_past_call_has_the_format_that_it_teaches():
    template = '{{ tools }} Write <tool_call>\n{"name": NAME}\n</tool_call>. {{ messages[-1].content }}'
    plan = TextProcessor(smollm2_config(), template).prepare(Request(Chat(ASK, [CLOCK]))).tools
    assert plan.format == TOOL_FORMATS["hermes"]
