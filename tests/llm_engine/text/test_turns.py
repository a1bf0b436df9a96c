"""Any order of turns reaches the model whole, on templates that refuse or leave out many."""

import random
from functools import cache
from itertools import count, pairwise

import pytest

from llm_engine.spec.errors import RequestError
from llm_engine.text.request import Chat
from llm_engine.text.template import ChatTemplate
from tests.llm_engine.text import families
from tests.llm_engine.text.strict_templates import TEMPLATES
from tests.support.text_models import CLOCK, HERMES_TEMPLATE, smollm2_config

KINDS = ("system", "developer", "user", "assistant", "empty", "calls", "text and calls", "tool")


@cache
def processor(template):
    return families.processor(smollm2_config(), template)


def prompt(template, messages, tools=(CLOCK,), **options):
    text = processor(template)
    return text.detokenize(text.tokenize(Chat(messages, tools, **options)))


class Talk:
    """A conversation in which every text, and every call's argument, is a word of its own."""

    def __init__(self, seed):
        self.chance, self._numbers = random.Random(seed), count()
        self.messages, self.words, self.unanswered = [], [], []

    def add(self, *kinds):
        for kind in kinds:
            self.messages.append(self._message(kind))
        return self

    def _message(self, kind):
        if kind == "empty":
            return {"role": "assistant", "content": "", "reasoning": "Hm."}
        if kind == "tool":
            self.chance.shuffle(self.unanswered)
            call_id = self.unanswered.pop() if self.unanswered else "a_call_that_was_trimmed_away"
            return {"role": "tool", "tool_call_id": call_id, "content": self._word()}
        if "calls" not in kind:
            return {"role": kind, "content": self._word()}
        calls = [self._call() for _ in range(self.chance.randint(1, 3))]
        content = self._word() if "text" in kind else None
        return {"role": "assistant", "content": content, "reasoning": "Hm.", "tool_calls": calls}

    def _call(self):
        self.unanswered.append(f"call_{next(self._numbers)}")
        return {"id": self.unanswered[-1], "function": {"name": "get_time", "arguments": {"zone": self._word()}}}

    def _word(self):
        self.words.append(f"w{next(self._numbers)}w")
        return self.words[-1]


@pytest.mark.parametrize("family", TEMPLATES)
def test_no_order_of_turns_is_refused_and_every_text_is_shown_once(family):
    for seed in range(300):
        talk = Talk(seed)
        talk.add(*talk.chance.choices(KINDS, k=talk.chance.randint(1, 9)))
        text = prompt(TEMPLATES[family], talk.messages, [CLOCK] if seed % 3 else [])
        assert [word for word in talk.words if text.count(word) != 1] == [], f"seed {seed}"


# Nemo moves the system prompt to each new question, and gpt-oss drops its reasoning at each answer.
@pytest.mark.parametrize("family", sorted(TEMPLATES.keys() - {"mistral-nemo"}))
def test_each_prompt_of_an_agent_extends_the_one_before(family):
    replies = ("calls", "text and calls") if family == "gpt-oss" else ("calls", "text and calls", "assistant")
    for seed in range(40):
        talk, prompts = Talk(seed), []
        talk.add(*talk.chance.choices(("system", "developer"), k=seed % 3), "user")
        for _ in range(5):
            talk.add(*talk.chance.choices(("developer", "user"), k=talk.chance.randint(0, 2)))
            prompts.append(prompt(TEMPLATES[family], talk.messages))
            talk.add(talk.chance.choice(replies))
            talk.add(*["tool"] * len(talk.unanswered) or ["user"])
        assert all(later.startswith(earlier) for earlier, later in pairwise(prompts)), f"seed {seed}"


def test_a_system_prompt_that_is_written_only_into_a_final_question_stays_there_through_the_calls():
    talk = Talk(0).add("system", "user", "assistant", "user")
    asked = prompt(TEMPLATES["mistral-nemo"], talk.messages)
    assert prompt(TEMPLATES["mistral-nemo"], talk.add("calls", "tool").messages).startswith(asked)


@pytest.mark.parametrize(
    ("family", "kinds", "expected"),
    [
        ("gpt-oss", ("system", "developer", "user"), "<developer>w0w\n\nw1wnull\n<user>w2w\n<assistant>"),
        ("gemma3", ("system", "user", "developer", "user"), "<user>w0w w1w\n\nw2w\n\nw3w\n<assistant>"),
        ("gemma3", ("assistant", "user"), "<user>\n<assistant>w0w\n<user>w1w\n<assistant>"),
        ("qwen3.5", ("system",), "<effort>xhigh\n<system>nullw0w\n<user>\n<assistant>"),
        ("qwen3.5", ("assistant", "user"), "<effort>xhigh\n<system>null\n<assistant>w0w\n<user>w1w\n<assistant>"),
        ("ministral3", ("user", "tool", "empty"), "<system>null\n<user>w0w\n\n<tool_response>w1w</tool_response>\n"),
    ],
)
def test_a_refused_order_becomes_the_nearest_that_the_template_takes(family, kinds, expected):
    assert prompt(TEMPLATES[family], Talk(0).add(*kinds).messages, []) == expected


def test_a_question_straight_after_a_result_stays_the_users_on_mistrals_template():
    talk = Talk(1).add("user", "calls", "tool", "user")
    assert prompt(TEMPLATES["ministral3"], talk.messages).endswith("<tool>w3w\n<assistant>OK.\n<user>w4w\n")


def test_calls_that_the_template_does_not_write_are_shown_in_the_format_that_it_teaches():
    text = prompt(TEMPLATES["smollm3"], Talk(1).add("user", "calls", "tool").messages)
    assert '<assistant><tool_call>\n{"name": "get_time", "arguments": {"zone": "w2w"}}\n</tool_call>\n<tool>w3w' in text


def test_results_that_come_late_are_named_for_their_own_calls():
    calls = [{"role": "assistant", "tool_calls": [{"id": name, "function": {"name": name}}]} for name in ("one", "two")]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in ("one", "two")]
    text = prompt(TEMPLATES["gpt-oss"], [{"role": "user", "content": "Go."}, *calls, *results])
    assert "<one>ONE" in text and "<two>TWO" in text


def test_an_empty_final_turn_can_be_continued_on_a_template_that_refuses_empty_turns():
    options = {"add_generation_prompt": False, "continue_final_message": True}
    text = prompt(TEMPLATES["ministral3"], Talk(0).add("user", "empty").messages, **options)
    assert text.endswith("<user>w0w\n<assistant>")


def test_a_template_that_takes_every_order_gets_the_turns_as_they_came():
    messages = Talk(0).add("assistant", "system", "system", "user", "user", "tool", "empty", "system").messages
    unfitted = ChatTemplate(HERMES_TEMPLATE, {}).render(Chat(messages), messages, [CLOCK])
    assert prompt(HERMES_TEMPLATE, messages) == unfitted


@pytest.mark.parametrize(
    ("asked", "given"), [("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_a_template_gets_the_nearest_effort_that_it_takes(asked, given):
    hello = Talk(0).add("user").messages
    for options in ({"reasoning_effort": asked}, {"template_kwargs": {"reasoning_effort": asked}}):
        assert prompt(TEMPLATES["qwen3.5"], hello, **options).startswith(f"<effort>{given}\n")
    assert prompt("{{ messages }}{{ reasoning_effort }}", hello, reasoning_effort=asked).endswith(asked)


def test_no_effort_turns_thinking_off_and_an_unknown_one_is_left_to_the_template():
    hello = Talk(0).add("user").messages
    assert "<effort>" not in prompt(TEMPLATES["qwen3.5"], hello, reasoning_effort="none")
    with pytest.raises(RequestError, match="unknown effort"):
        prompt(TEMPLATES["qwen3.5"], hello, reasoning_effort="hihg")
