import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Chat
from router.frontend.grpc.prefixes import stable_prefix
from tests.support.text_models import sentencepiece_config, smollm2_config

# Trims each message, and writes the system prompt only within the first user's turn.
FOLDING_TEMPLATE = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}[turn]"
    "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content | trim }}\n\n{% endif %}"
    "{{ m.content | trim }}[end]{% endfor %}"
)
DOCUMENT = "keep to these rules, and answer in a short sentence " * 3


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def text(request, tmp_path_factory):
    if request.param == "byte-level":
        return TextProcessor(smollm2_config())
    return TextProcessor(sentencepiece_config(tmp_path_factory.mktemp("tokenizer"), FOLDING_TEMPLATE))


def sent_as(form, content, *later):
    return content if form == "text" else Chat([{"role": form, "content": content}, *later])


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    form=st.sampled_from(["text", "system", "user"]),
    last=st.sampled_from(["please", "please.", "(so)", "12", "caf\xe9", "a:\n-"]),
    saved_end=st.sampled_from(["", "\n", "\n\n", " \n"]),
    sent_end=st.sampled_from(["", "\n", " ", "\n\nWhy?", " Why?", "\n  indented"]),
)
def test_a_prompt_that_starts_with_the_text_starts_with_nearly_all_its_tokens(text, form, last, saved_end, sent_end):
    prefix = stable_prefix(text, sent_as(form, DOCUMENT + last + saved_end), "")
    later = [{"role": "user", "content": "Why?"}] if form == "system" else []
    assert text.tokenize(sent_as(form, DOCUMENT + last + sent_end, *later))[: len(prefix)] == prefix
    assert DOCUMENT.strip() in text.detokenize(prefix)


def test_token_ids_are_taken_as_they_are(text):
    assert stable_prefix(text, [5, 6, 7], "") == [5, 6, 7]
