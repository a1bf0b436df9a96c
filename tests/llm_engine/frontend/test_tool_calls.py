import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_engine.frontend.grammar.matcher import GrammarCompiler, GrammarMatcher
from llm_engine.frontend.processor import TextProcessor
from llm_engine.frontend.request import Chat, Request, SamplingParams, StructuredOutputs
from llm_engine.frontend.result import CompletionOutput
from llm_engine.frontend.tool_calls import ToolCallParser
from llm_engine.frontend.tool_formats import FORCED_FORMAT, TOOL_FORMATS
from llm_engine.frontend.tool_plan import ToolPlan
from llm_engine.spec.errors import RequestError
from tests.support.text_models import CLOCK, HERMES_TEMPLATE, WEATHER, read_tokens, sentencepiece_config

quick = settings(max_examples=100, derandomize=True, deadline=None)
FORMATS = TOOL_FORMATS | {"forced": FORCED_FORMAT}
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<think>", "</think>"]
ASK = [{"role": "user", "content": "weather?"}]
STRICT_WEATHER = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
OSLO, BAD = {"name": "get_weather", "arguments": {"city": "Oslo"}}, {"name": "get_weather", "arguments": {"city": 7}}
TIME = {"name": "get_time", "arguments": {}}

tricky_text = st.lists(st.sampled_from(['"', "\\", "{", "}", "]", ",", ":", "é", "name", *MARKERS])).map("".join)
json_values = st.recursive(
    st.none() | st.integers() | tricky_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tricky_text, inner, max_size=3),
    max_leaves=5,
)


def written(family, calls, **options):
    """As the family's template teaches the model to write them."""
    if family == "llama3_json":
        calls = [{key.replace("arguments", "parameters"): value for key, value in call.items()} for call in calls]
    texts = [json.dumps(call, ensure_ascii=False, **options) for call in calls]
    return {
        "hermes": "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts),
        "mistral": f"[TOOL_CALLS] [{', '.join(texts)}]",
        "llama3_json": "; ".join(texts),
        "forced": "\n".join(texts),
    }[family]


def split(family, text, size=1, several=True):
    parser = ToolCallParser(ToolPlan(FORMATS[family], frozenset({"get_weather", "get_time"}), several))
    choice = CompletionOutput(0)
    for start in range(0, len(text), size):
        plain, calls = parser.parse(text[start : start + size], start + size >= len(text))
        choice.add(CompletionOutput(0, [], plain, tool_calls=calls))
    return choice.text, [(call.name, call.arguments) for call in choice.tool_calls]


@quick
@given(
    st.sampled_from(list(FORMATS)),
    st.lists(st.dictionaries(tricky_text, json_values, max_size=3), min_size=1, max_size=3),
    st.integers(1, 9),
    st.booleans(),
    st.sampled_from([None, 2]),
)
def test_calls_are_read_back_as_written_however_the_text_is_cut(family, arguments, size, name_last, indent):
    calls = [{"name": "get_weather", "arguments": each} for each in arguments]
    calls = [dict(reversed(call.items())) for call in calls] if name_last else calls
    text, found = split(family, written(family, calls, indent=indent), size)
    assert text == ""
    assert [(name, json.loads(each)) for name, each in found] == [("get_weather", each) for each in arguments]


@quick
@given(st.sampled_from(list(FORMATS)), st.lists(tricky_text | st.sampled_from(" \n[")).map("".join), st.integers(1, 9))
def test_text_without_a_call_is_left_as_it_is(family, text, size):
    assert split(family, text, size) == (text, [])


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("hermes", f"I'll look.\n{written('hermes', [TIME])}\nDone.", ("I'll look.\nDone.", [("get_time", "{}")])),
        ("hermes", '<tool_call>{"name": "get_time"}</tool_call>', ("", [("get_time", "{}")])),
        ("hermes", '<tool_call>{"name": "get_weather", "arguments": {"ci', ("", [("get_weather", '{"ci')])),
        ("hermes", '<tool_call>{"name": "launch", "arguments": {}}</tool_call>', None),
        ("hermes", json.dumps(OSLO), None),
        ("mistral", '[TOOL_CALLS][{"name": "get_time", "arguments": {}, "id": "x"}]', ("", [("get_time", "{}")])),
        ("llama3_json", '<|python_tag|>{"name": "get_time", "parameters": {}}', ("", [("get_time", "{}")])),
        ("llama3_json", f"Write {json.dumps(OSLO)}", None),
        ("llama3_json", '{"city": "Oslo", "name": "get_time"}', None),
    ],
)
def test_calls_among_text(family, text, expected):
    assert split(family, text) == (expected or (text, []))


def test_only_the_first_call_is_reported_without_parallel_calls():
    assert split("hermes", written("hermes", [TIME, OSLO]), several=False) == ("", [("get_time", "{}")])


@pytest.fixture(scope="module", params=[(MARKERS, []), ([], MARKERS), ([], [])], ids=["special", "added", "spelled"])
def model(request, tmp_path_factory):
    config = sentencepiece_config(tmp_path_factory.mktemp("tools"), HERMES_TEMPLATE, *request.param)
    return config, GrammarCompiler(config)


def tokens(text, output):
    """In bytes, so that the tokenizer puts no space before the text."""
    for marker in MARKERS:
        before, found, after = output.partition(marker)
        if found and (marker_id := text.tokenizer.token_id(marker)):
            return [*tokens(text, before), marker_id, *tokens(text, after)]
    return [3 + byte for byte in output.encode()]


def allows(model, request, output, family="auto"):
    config, compiler = model
    text = TextProcessor(config, tool_call_parser=family)
    matcher = GrammarMatcher(compiler, text.prepare(request).engine_request.sampling.grammar)
    try:
        return bool(matcher.next_mask(0, tokens(text, output))[0] & 1 << 2)
    except RequestError:
        return False


@pytest.mark.parametrize("family", TOOL_FORMATS)
def test_arguments_stream_and_the_choice_ends_with_tool_calls(model, family):
    text = TextProcessor(model[0], tool_call_parser=family)
    output = [*tokens(text, written(family, [OSLO, TIME])), 2]
    choice, deltas = read_tokens(text, Request(Chat(ASK, [WEATHER, CLOCK])), output)
    assert [{"name": call.name, "arguments": json.loads(call.arguments)} for call in choice.tool_calls] == [OSLO, TIME]
    assert (choice.text, choice.finish_reason) == ("", "tool_calls")
    assert sum(bool(delta.tool_calls) for delta in deltas) > 10
    assert len({call.id for call in choice.tool_calls}) == 2
    plain, _ = read_tokens(text, Request(Chat(ASK, [WEATHER, CLOCK], "none")), output)
    assert (plain.tool_calls, plain.finish_reason) == ([], "stop")


@pytest.mark.parametrize("family", TOOL_FORMATS)
def test_a_strict_tool_leaves_text_free_but_holds_calls_to_its_schema(model, family):
    request = Request(Chat(ASK, [STRICT_WEATHER, CLOCK]))
    for output in ("", "It {rains}.\n", "<think>hm</think>no", written(family, [OSLO]), written(family, [OSLO, TIME])):
        assert allows(model, request, output, family), output
    assert allows(model, request, "<think>hm</think>\n" + written("hermes", [OSLO]), "hermes")
    assert not allows(model, request, written(family, [BAD]), family)
    single = Request(Chat(ASK, [STRICT_WEATHER, CLOCK], parallel_tool_calls=False))
    assert allows(model, single, written(family, [OSLO]), family)
    assert not allows(model, single, written(family, [OSLO, TIME]), family)


@pytest.mark.parametrize("family", TOOL_FORMATS)
def test_whatever_a_model_writes_after_its_opener_is_a_valid_strict_call(model, family):
    config, compiler = model
    text, request = TextProcessor(config, tool_call_parser=family), Request(Chat(ASK, [STRICT_WEATHER]))
    grammar, chance = text.prepare(request).engine_request.sampling.grammar, random.Random(0)

    def allowed_after(token_ids):
        return np.unpackbits(np.frombuffer(matcher.next_mask(0, token_ids), np.uint8), bitorder="little")

    for _ in range(5):
        output = tokens(text, "Hm. " + TOOL_FORMATS[family].opener)
        matcher = GrammarMatcher(compiler, grammar)
        assert allowed_after(output[:-1])[output[-1]]
        while output[-1] != 2:
            output.append(int(chance.choice(allowed_after(output[-1:]).nonzero()[0])))
        choice, _ = read_tokens(text, request, output)
        assert (choice.text, choice.finish_reason) == ("Hm.", "tool_calls")
        for call in choice.tool_calls:
            jsonschema.validate(json.loads(call.arguments), WEATHER["function"]["parameters"])


def test_a_forced_call_allows_only_what_was_asked_for(model):
    def request(choice, **params):
        return Request(Chat(ASK, [WEATHER, CLOCK], choice), SamplingParams(**params))

    named = request({"type": "function", "function": {"name": "get_time"}})
    either = request("auto", structured_outputs=StructuredOutputs(json={"type": "array"}))
    outputs = ["hello", "[1]", *(written("forced", calls) for calls in ([TIME], [OSLO], [OSLO, TIME], [BAD]))]
    assert [allows(model, request("required"), output) for output in outputs] == [0, 0, 1, 1, 1, 0]
    assert [allows(model, named, output) for output in outputs] == [0, 0, 1, 0, 0, 0]
    assert [allows(model, either, output) for output in outputs] == [0, 1, 1, 1, 1, 0]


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
