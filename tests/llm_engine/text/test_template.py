import json

import pytest
from transformers import AutoTokenizer

from llm_engine.spec.errors import RequestError, StartError
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Chat, Request
from llm_engine.text.template import read_chat_template
from tests.support.text_models import CLOCK, HERMES_TEMPLATE, WEATHER, sentencepiece_config, smollm2_config

TALK = [
    {"role": "system", "content": "Be brief. <b>&</b>"},
    {"role": "user", "content": " Où est la gare? \N{SNOWMAN}\n"},
    {"role": "assistant", "content": "Là-bas. "},
]
# Every part of the environment that Transformers gives a template.
BUSY_TEMPLATE = """\
{{ bos_token }}{% set seen = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == "system" %}{{ message | tojson(indent=1) }}{% continue %}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {% generation %}[{{ seen.turns }}] {{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ strftime_now("year") }} {{ mood }} {{ tools is none }} {{ documents is none }} {{ add_generation_prompt }}
"""


def both(config):
    return TextProcessor(config), AutoTokenizer.from_pretrained(config.folder)


@pytest.mark.parametrize("template", [None, BUSY_TEMPLATE, HERMES_TEMPLATE], ids=["smollm2", "busy", "hermes"])
def test_chat_ids_equal_those_of_transformers(template, tmp_path):
    ours, theirs = both(sentencepiece_config(tmp_path, template) if template else smollm2_config())
    for messages in (TALK, TALK[:2], TALK[1:2]):
        for opening, continuing in ((True, False), (False, False), (False, True)):
            options = {"add_generation_prompt": opening, "continue_final_message": continuing}
            expected = theirs.apply_chat_template(messages, mood="calm", **options).input_ids
            chat = Chat(messages, template_kwargs={"mood": "calm"}, **options)
            assert ours.prepare(Request(chat)).engine_request.prompt_token_ids == expected


def test_bos_is_written_once_for_a_chat_and_a_text_and_never_for_token_ids(tmp_path):
    text = TextProcessor(sentencepiece_config(tmp_path, BUSY_TEMPLATE))
    assert text.prepare(Request(Chat(TALK))).engine_request.prompt_token_ids.count(1) == 1
    assert text.prepare(Request("hello")).engine_request.prompt_token_ids.count(1) == 1
    assert text.prepare(Request("")).engine_request.prompt_token_ids == [1]
    assert text.prepare(Request([40, 41])).engine_request.prompt_token_ids == [40, 41]


def test_tools_and_past_calls_reach_the_template_as_transformers_passes_them(tmp_path):
    templates = [{"name": "default", "template": BUSY_TEMPLATE}, {"name": "tool_use", "template": HERMES_TEMPLATE}]
    ours, theirs = both(sentencepiece_config(tmp_path, templates))

    def talk(arguments, content):
        call = {"id": "a1", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
        called = {"role": "assistant", "content": content, "tool_calls": [call]}
        return [TALK[1], called, {"role": "tool", "tool_call_id": "a1", "content": "rain"}]

    arguments, tools = {"city": "Zürich"}, [WEATHER, CLOCK]
    expected = theirs.apply_chat_template(talk(arguments, ""), tools=tools, add_generation_prompt=True).input_ids
    assert ours.tokenize(Chat(talk(json.dumps(arguments), None), tools)) == expected


@pytest.mark.parametrize(
    ("template", "chat", "message"),
    [
        (None, Chat(TALK), "has no chat template"),
        ("{{ raise_exception('roles must alternate') }}", Chat(TALK), "roles must alternate"),
        ("{{ messages[0].content + 1 }}", Chat(TALK), "chat template refused"),
        ("{{ messages.append(1) }}", Chat(TALK), "unsafe"),
        ("{{ messages }}", Chat(TALK, template_kwargs={"messages": []}), "may not set messages"),
        ("{{ messages }}", Chat(TALK, continue_final_message=True), "add_generation_prompt"),
        ("{{ messages }}", Chat([{"role": "user"}]), "has no content"),
        ("{{ messages }}", Chat([{"role": "pirate", "content": "arr"}]), r"messages\[0\].role"),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_refused_with_its_cause(template, chat, message, tmp_path):
    with pytest.raises(RequestError, match=message) as refusal:
        TextProcessor(sentencepiece_config(tmp_path), template).prepare(Request(chat))
    assert refusal.value.code == "invalid_request"


def test_a_template_file_may_have_a_bom_and_crlf(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_bytes(HERMES_TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_chat_template(path) == HERMES_TEMPLATE


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{{ messages }}\n{% for %}", "line 2"),
        (b"{{ messages | no_such_filter }}", "no_such_filter"),
        (b"", "never reads `messages`"),
        ("{{ messages }}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_template_file_is_refused_at_start(content, message, tmp_path):
    (tmp_path / "template.jinja").write_bytes(content)
    with pytest.raises(StartError, match=message):
        read_chat_template(tmp_path / "template.jinja")
