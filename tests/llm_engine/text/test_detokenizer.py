import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_engine.text.processor import TextProcessor
from llm_engine.text.reasoning import THINK_TAGS, Reasoning
from llm_engine.text.request import Chat, Request, SamplingParams, StructuredOutputs
from llm_engine.text.scanners import StringScanner
from tests.support.text_models import HERMES_TEMPLATE, read_tokens, sentencepiece_config, smollm2_config

quick = settings(max_examples=300, derandomize=True, deadline=None)
HELLO = [{"role": "user", "content": "hello"}]
EOS = 2


@pytest.fixture(scope="module")
def text():
    return TextProcessor(smollm2_config(), HERMES_TEMPLATE)


def first_stop(text, stops):
    """By brute force: the text before the stop string that is completed first, and that string."""
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - len(max(found, key=len))], max(found, key=len)
    return text, None


@quick
@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=4))
def test_a_stop_is_found_however_the_text_is_cut_and_no_more_is_held_than_must_be(pieces, stops):
    scanner, seen, sent, match = StringScanner(stops), "", "", None
    for piece in pieces:
        before, match, _ = scanner.scan(piece)
        seen, sent = seen + piece, sent + before
        if match:
            break
        assert any(stop.startswith(seen[len(sent) :]) for stop in stops)
    assert (sent + scanner.flush(), match) == first_stop("".join(pieces), stops)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"stop": "wo thr"}, ("one t", "stop", "wo thr", 3)),
        ({"stop": "wo thr", "include_stop_str_in_output": True}, ("one two thr", "stop", "wo thr", 3)),
        ({"stop": "one"}, ("", "stop", "one", 1)),
        ({"stop": "two three!", "max_tokens": 3}, ("one two three", "length", None, 3)),
        ({"stop": "three", "max_tokens": 3}, ("one two ", "stop", "three", 3)),
        ({"stop": "one", "min_tokens": 1}, ("one two three ", "stop", "one", 4)),
        ({"stop": "one more"}, ("one two three one", "stop", None, 5)),
        ({"stop_token_ids": [827]}, ("one", "stop", 827, 2)),
        ({"stop_token_ids": [827], "include_stop_str_in_output": True}, ("one two", "stop", 827, 2)),
        ({"ignore_eos": True}, ("one two three one", "length", None, 5)),
        ({"ignore_eos": True, "skip_special_tokens": False}, ("one two three one<|im_end|>", "length", None, 5)),
    ],
)
def test_how_a_choice_ends(text, params, expected):
    output = text.tokenize("one two three one<|im_end|>")
    assert output[1] == 827
    choice, _ = read_tokens(text, Request("count", SamplingParams(**params)), output)
    assert (choice.text, choice.finish_reason, choice.stop_reason, len(choice.tokens)) == expected


@quick
@given(st.lists(st.sampled_from(["<think>", "</think>", "</", "<", "\n", " ", "a"])), st.booleans(), st.data())
def test_reasoning_is_split_the_same_however_the_text_is_cut(parts, opened, data):
    whole = "".join(parts)
    expected = ("", whole)
    if opened or whole.lstrip().startswith("<think>"):
        reasoning, _, answer = (whole if opened else whole.lstrip().removeprefix("<think>")).partition("</think>")
        expected = (reasoning.lstrip(), answer.lstrip())
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(whole))))), len(whole)]
    parser = Reasoning(THINK_TAGS, opened).parser()
    split = [parser.parse(whole[cuts[i] : cuts[i + 1]], i == len(cuts) - 2) for i in range(len(cuts) - 1)]
    assert tuple(map("".join, zip(*split, strict=True))) == expected


@pytest.mark.parametrize(
    ("request_", "output", "expected"),
    [
        (Request(Chat(HELLO)), "<think>\nHm.</think>\n\nHi!", ("Hm.", "Hi!")),
        (Request(Chat(HELLO, template_kwargs={"open_thinking": True})), "Hm.</think>Hi!", ("Hm.", "Hi!")),
        (Request(Chat(HELLO, template_kwargs={"enable_thinking": False})), "Hi!", ("", "Hi!")),
        (Request(Chat(HELLO)), "<think>Cut sho", ("Cut sho", "")),
        (Request("hello"), "<think>Hm.</think>Hi!", ("", "<think>Hm.</think>Hi!")),
        (
            Request(
                Chat(HELLO, template_kwargs={"open_thinking": True}),
                SamplingParams(structured_outputs=StructuredOutputs(json_object=True)),
            ),
            "Hm.</think>\n\n{}",
            ("Hm.", "{}"),
        ),
    ],
)
def test_a_chat_has_its_reasoning_apart(text, request_, output, expected):
    choice, _ = read_tokens(text, request_, text.tokenize(output))
    assert (choice.reasoning, choice.text) == expected


def test_reasoning_markers_that_are_special_tokens_are_still_seen(tmp_path):
    text = TextProcessor(sentencepiece_config(tmp_path, HERMES_TEMPLATE, markers=["<think>", "</think>"]))
    choice, _ = read_tokens(text, Request(Chat(HELLO)), [*text.tokenize("<think>hm</think>hi", False), EOS])
    assert (choice.reasoning, choice.text, choice.finish_reason) == ("hm", "hi", "stop")


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"stop": "<|im_start|>"}, ("one", "<|im_start|>")),
        ({"stop": "<|im_start|>", "include_stop_str_in_output": True}, ("one<|im_start|>", "<|im_start|>")),
        ({"stop": "<|im_start|>user"}, ("onetwo", "<|im_start|>user")),
        ({"stop": "start"}, ("onetwouser", None)),
    ],
)
def test_a_stop_string_may_hold_a_special_token(text, params, expected):
    choice, _ = read_tokens(
        text, Request("a", SamplingParams(**params)), text.tokenize("one<|im_start|>two<|im_start|>user")
    )
    assert (choice.text, choice.stop_reason) == expected
