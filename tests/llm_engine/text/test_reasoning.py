import pytest

from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Chat, Request, SamplingParams, StructuredOutputs
from tests.llm_engine.text.families import ASK, EOS
from tests.support.text_models import CLOCK, WEATHER, allowed_ids, read_tokens, smollm2_config

# The family, what its template writes last, what opens and closes the reasoning, and what comes before the answer.
WAYS = {
    "tags": ("hermes", "", "<think>", "</think>", ""),
    "opened": ("hermes", "<think>\n", "", "</think>", ""),
    "channels": (
        "openai",
        "",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
}
each_way = pytest.mark.parametrize(("family", "opening", "opener", "closer", "header"), WAYS.values(), ids=WAYS)
STRUCTURES = [
    (StructuredOutputs(json={"type": "array"}), "[1]"),
    (StructuredOutputs(choice=[" yes", "no"]), " yes"),
    (StructuredOutputs(grammar='start: "a" "b"+'), "abb"),
]


def asked(opening, tools=(), choice=None, **params):
    return Request(Chat(ASK, tools, choice, template_kwargs={"opening": opening}), SamplingParams(**params))


@each_way
def test_the_structure_and_the_stop_strings_apply_to_the_answer_alone(marked, family, opening, opener, closer, header):
    thought = f"{opener}Say STOP {{no.{closer}{header}"
    for structure, text in STRUCTURES:
        request = asked(opening, structured_outputs=structure, stop="STOP")
        assert marked.allows(family, request, thought + text)
        assert marked.allows(family, request, header + text) == (not opening)
        assert not marked.allows(family, request, thought + "other")
        choice, _ = read_tokens(marked.text[family], request, [*marked.tokens(thought + text), EOS])
        assert (choice.reasoning, choice.text, choice.stop_reason) == ("Say STOP {no.", text, None)
    choice, _ = read_tokens(marked.text[family], asked(opening, stop="STOP"), marked.tokens(thought + "a STOP b"))
    assert (choice.text, choice.stop_reason) == ("a ", "STOP")


CALL = '<tool_call>{"name": "get_time", "arguments": {}}</tool_call>'


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(("opening", "opener"), [("", "<think>"), ("<think>\n", "")])
def test_a_call_ends_the_reasoning_unless_it_is_quoted(marked, choice, opening, opener):
    request = asked(opening, [CLOCK], choice)
    for output, reasoning in {
        f"Now.{CALL}": "Now.",
        f"Like `{CALL}`.</think>\n\n{CALL}": f"Like `{CALL}`.",
        f"After <tool_call>, a name.</think>{CALL}": "After <tool_call>, a name.",
        f'It is:\n<tool_call>{{"name": "NAME"</think>{CALL}': 'It is:\n<tool_call>{"name": "NAME"',
    }.items():
        assert marked.allows("hermes", request, opener + output)
        found, _ = read_tokens(marked.text["hermes"], request, [*marked.tokens(opener + output), EOS])
        assert (found.reasoning, found.text, len(found.tool_calls)) == (reasoning, "", 1)
    assert not marked.allows("hermes", request, opener + CALL.replace("{}", '{"hour": 1}'))
    assert marked.allows("hermes", request, f"{opener}`{CALL}`</think>") == (choice == "auto")


def test_a_closer_after_the_call_that_ended_the_reasoning_is_no_text(marked):
    request, output = asked("", [CLOCK]), f"<think>Now.{CALL}\n</think>\n\nI wrote </think> once."
    assert marked.allows("hermes", request, output)
    found, _ = read_tokens(marked.text["hermes"], request, [*marked.tokens(output), EOS])
    assert (found.reasoning, found.text, len(found.tool_calls)) == ("Now.", "I wrote </think> once.", 1)


def test_a_budget_does_not_reach_into_a_call_that_ended_the_reasoning(marked):
    request = asked("<think>\n", [WEATHER], thinking_token_budget=40)
    begun = marked.tokens('<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo')
    assert marked.tokens("m")[0] in allowed_ids(marked.matcher("hermes", request), begun)


def test_a_template_that_closes_the_reasoning_leaves_no_room_for_it(marked):
    request = asked("<think></think>\n", structured_outputs=StructuredOutputs(json_object=True))
    assert [marked.allows("hermes", request, text) for text in ("{}", "<think></think>{}")] == [True, False]


@each_way
@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_closes_the_reasoning_wherever_the_sample_runs(
    marked, family, opening, opener, closer, header, budget
):
    request = asked(opening, thinking_token_budget=budget)
    output, (letter,) = marked.tokens(opener), marked.tokens("m")
    while len(output) < 100 and EOS not in (allowed := allowed_ids(marked.matcher(family, request), output)):
        output.append(letter if letter in allowed else allowed[0])
    choice, _ = read_tokens(marked.text[family], request, [*output, letter, EOS])
    assert (choice.reasoning, choice.text) == ("m" * budget, "m")


def test_the_masks_of_a_draft_are_those_of_its_tokens_one_by_one_and_leave_the_sample_as_it_was(marked, monkeypatch):
    monkeypatch.setattr("llm_engine.text.grammar.matcher.DRAFT_CPU_S", 1000)
    request = asked("<think>\n", thinking_token_budget=2, structured_outputs=STRUCTURES[0][0])
    draft = [*marked.tokens("m") * 2, *marked.tokens("</think>"), *marked.tokens("[1")]
    drafting, plain = marked.matcher("hermes", request), marked.matcher("hermes", request)
    assert drafting.next_mask(0, []) == plain.next_mask(0, [])
    wanted = [plain.next_mask(0, [token_id]) for token_id in draft]
    assert list(drafting.draft_masks(0, [*draft, *marked.tokens("}"), *marked.tokens("]")])) == wanted
    assert drafting.next_mask(0, draft[:1]) == wanted[0]


def test_a_template_that_only_opens_the_reasoning_is_understood():
    text = TextProcessor(smollm2_config(), "{{ messages[0].content }}<|im_start|>assistant\n<think>")
    choice, _ = read_tokens(text, Request(Chat(ASK)), text.tokenize("Hm.</think>\n\nHi!"))
    assert (choice.reasoning, choice.text) == ("Hm.", "Hi!")
