"""A chat's images become the tokens that Transformers' processors give, whatever its template and its text."""

import base64
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from clusterctl.sdk.requests import chat_request
from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import RequestError
from llm_engine.text import image_tokens
from llm_engine.text.chat_images import OLD_IMAGE_NOTE
from llm_engine.text.processor import TextProcessor
from llm_engine.text.turns import MOVED_IMAGE_NOTE, MOVED_IMAGES_CAPTION
from llm_engine.vision import files
from tests.support.image_parts import data_url, image_file, vision_config
from tests.support.text_models import CLOCK
from tests.support.vision_models import SMOLVLM, picture, reference_prompt, user_turn, vision_checkpoint

FIRST, SECOND, THIRD = (image_file(seed=seed) for seed in range(3))
ANSWER = {"role": "assistant", "content": "Yes."}
CHAT = [
    {"role": "system", "content": "Be brief."},
    user_turn(picture(), "What is this?"),
    ANSWER,
    user_turn("And\n", picture(20, 50, 1), picture(33, 33, 2), "\nthese?"),
]
PARTS = "{% for part in message.content %}{{ '[IMG]' if part.type == 'image' else part.text }}{% endfor %}"
ONLY_PARTS = "{% for message in messages %}<{{ message.role }}>" + PARTS + "{% endfor %}"
# The parts of the ROLES are shown, and those of any other role become OTHERWISE.
WITH_TOOLS = (
    "{{ tools | length if tools }}{% for message in messages %}<{{ message.role }}>"
    "{% if message.content is string %}{{ message.content }}{% elif message.role in ROLES %}"
    + PARTS
    + "{% else %}OTHERWISE{% endif %}"
    "{% for call in message.tool_calls or [] %}{{ call.function.arguments }}{% endfor %}{% endfor %}"
)


def result(call_id, *parts):
    return user_turn(*parts) | {"role": "tool", "tool_call_id": call_id}


def calls(*ids, arguments="{}"):
    made = [{"id": each, "function": {"name": "get_time", "arguments": arguments}} for each in ids]
    return {"role": "assistant", "tool_calls": made}


def prepare(text, messages, tenant="", **options):
    return text.prepare(chat_request(messages, None, options), tenant)


def shown(text, messages, **options):
    """The prompt, with `@` for each image of Mistral's, and the files of those images in order."""
    prepared = prepare(text, messages, **options)
    ids, images = prepared.engine_request.prompt_token_ids, prepared.engine_request.images
    starts, ends = [0, *(image.end + 1 for image in images)], [*(image.start for image in images), len(ids)]
    prompt = "@".join(text.detokenize(ids[start:end]) for start, end in zip(starts, ends, strict=True))
    return prompt, [prepared.image_files[image.digest] for image in images]


def refusal(text, messages, **options):
    with pytest.raises(RequestError) as caught:
        prepare(text, messages, **options)
    return caught.value


@pytest.fixture(scope="module")
def mistral():
    return TextProcessor(vision_config("mistral3"))


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "mistral3"])
def test_the_prompt_is_that_of_transformers(family):
    text = TextProcessor(vision_config(family))
    request = prepare(text, CHAT).engine_request
    assert request.prompt_token_ids == reference_prompt(vision_checkpoint(family), CHAT)
    assert text.tokenize(chat_request(CHAT, None, {}).prompt) == request.prompt_token_ids
    is_image = [token_id == text.config.vision.token_id for token_id in request.prompt_token_ids]
    assert len({image.digest for image in request.images}) == 3
    assert sum(image.tokens for image in request.images) == sum(is_image)
    for image in request.images:
        assert is_image[image.start] and is_image[image.end - 1]
        assert sum(is_image[image.start : image.end]) == image.tokens


@pytest.mark.slow
def test_the_prompt_of_the_published_smolvlm_is_that_of_transformers():
    text = TextProcessor(config := plan_engine(EngineOptions(SMOLVLM, num_blocks=1024), workers=1))
    for messages in (CHAT, [user_turn("Hello")]):
        assert prepare(text, messages).engine_request.prompt_token_ids == reference_prompt(
            Path(config.folder), messages
        )


@pytest.mark.parametrize("max_images", [0, 100])
def test_a_template_that_reads_only_parts_is_given_text_as_parts(max_images):
    text = TextProcessor(vision_config("mistral3", max_images=max_images), ONLY_PARTS)
    messages = [{"role": "user", "content": "Hello"}, ANSWER]
    assert shown(text, messages)[0] == "<user>Hello<assistant>Yes."
    assert shown(text, messages, continue_final_message=True)[0] == "<user>Hello<assistant>Yes."


def test_a_template_that_knows_no_images_still_shows_them():
    text = TextProcessor(vision_config("mistral3"), "{% for each in messages %}<{{ each.content }}>{% endfor %}")
    assert shown(text, [user_turn("a", FIRST, "b", "c", SECOND)]) == ("<a@b\nc@>", [FIRST, SECOND])


def test_a_template_that_loses_an_image_is_not_obeyed():
    text = TextProcessor(vision_config("mistral3"), ONLY_PARTS.replace("in messages", "in messages[-3:]"))
    messages = [user_turn(FIRST), ANSWER, user_turn("Why?"), ANSWER, user_turn("Why?")]
    assert "leaves out or repeats an image" in refusal(text, messages).message


@pytest.mark.parametrize("otherwise", ["", "{{ raise_exception('no') }}", "{{ message.content | string }}", None])
def test_the_images_of_results_are_seen_with_any_template(otherwise):
    roles = "['user', 'tool']" if otherwise is None else "['user']"
    template = WITH_TOOLS.replace("ROLES", roles).replace("OTHERWISE", otherwise or "")
    messages = [user_turn("Look"), calls("a", "b"), result("a", "One", FIRST), result("b", SECOND)]
    prompt, images = shown(TextProcessor(vision_config("mistral3"), template, "hermes"), messages, tools=[CLOCK])
    moved = f"<tool>One{MOVED_IMAGE_NOTE}<tool>{MOVED_IMAGE_NOTE}<user>@@{MOVED_IMAGES_CAPTION}"
    assert prompt.endswith("<tool>One@<tool>@" if otherwise is None else moved)
    assert images == [FIRST, SECOND]


def test_images_keep_their_files_when_their_turns_change_places():
    template = WITH_TOOLS.replace("ROLES", "['user', 'tool']").replace(
        "<{{", "{{ raise_exception('no') if message.role == 'tool' and not loop.previtem.tool_calls }}<{{"
    )
    messages = [user_turn("Look"), calls("a"), user_turn("Mine", FIRST), result("a", "Its", SECOND)]
    prompt, images = shown(TextProcessor(vision_config("mistral3"), template, "hermes"), messages, tools=[CLOCK])
    assert prompt.endswith("<tool>Its@<user>Mine@") and images == [SECOND, FIRST]


def test_results_in_the_general_format_keep_their_images(mistral):
    prompt, images = shown(mistral, [user_turn("Look"), calls("a"), result("a", "One", FIRST)], tools=[CLOCK])
    assert "<tool_response>One@</tool_response>" in prompt and images == [FIRST]


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "mistral3"])
@pytest.mark.parametrize("images", [(), (FIRST,)], ids=len)
def test_a_placeholder_that_a_user_types_is_plain_text(family, images):
    text = TextProcessor(config := vision_config(family))
    typed = f"a{config.vision.placeholder}{text.tokenizer.token_text(config.vision.token_id) * 2}b"
    messages = [user_turn(typed), calls("a", arguments={"key": typed}), result("a", typed, *images, typed)]
    request = prepare(text, messages).engine_request
    assert text.detokenize(request.prompt_token_ids).count(typed) == 4
    assert len(request.images) == len(images)
    assert request.prompt_token_ids.count(config.vision.token_id) == sum(image.tokens for image in request.images)
    for image in request.images:
        assert text.detokenize(request.prompt_token_ids[: image.start]).count(typed) == 3


def test_past_the_limit_the_oldest_images_become_notes_and_are_not_read():
    text = TextProcessor(vision_config("mistral3", max_images=2))
    prompt, images = shown(text, [user_turn(b"damaged", "a", FIRST), ANSWER, user_turn(SECOND)])
    assert f"{OLD_IMAGE_NOTE}\na@" in prompt and images == [FIRST, SECOND]
    assert shown(text, [user_turn("Look"), calls("a"), result("a", FIRST, SECOND, THIRD)])[1] == [SECOND, THIRD]
    error = refusal(text, [user_turn(FIRST, SECOND, THIRD)])
    assert error.param == "messages[0].content[2]" and "3 images but the limit is 2" in error.message


@pytest.mark.parametrize(("limit", "words", "max_tokens"), [(30, 0, None), (200, 500, None), (200, 0, 199)])
def test_a_prompt_that_is_too_long_says_what_its_images_take(limit, words, max_tokens):
    text = TextProcessor(replace(vision_config("gemma3"), max_model_len=limit))
    error = refusal(text, [user_turn(FIRST, SECOND, "word " * words)], max_tokens=max_tokens)
    assert error.code == "context_length_exceeded" and error.message.endswith("Its 2 images take 32 tokens")


@pytest.mark.parametrize(
    ("part", "role", "words"),
    [
        ({"type": "image", "image": FIRST[:200]}, "user", "cut off or damaged"),
        ({"type": "image", "image": FIRST[:200]}, "tool", "cut off or damaged"),
        ({"type": "image", "image": image_file(file_format="BMP")}, "user", "not a PNG"),
        ({"type": "image", "image": image_file(400, 1)}, "user", "too thin"),
        ({"type": "image", "image": FIRST}, "system", "only in a user's message"),
        ({"type": "image", "image": Path("/no/such.png")}, "user", "No such file"),
        ({"type": "image", "image": 5}, "user", "not int"),
        ({"type": "image"}, "tool", "no data and no URL"),
        ({"type": "image_url", "image_url": "data:image/png;base64,A*AA"}, "user", "not valid base64"),
        ({"type": "input_audio"}, "user", "only text and images"),
    ],
)
def test_a_bad_part_is_refused_by_name(mistral, part, role, words):
    error = refusal(mistral, [user_turn("Hi"), {"role": role, "content": [{"type": "text", "text": "a"}, part]}])
    assert error.code == "invalid_request" and words in error.message
    assert error.param.startswith("messages[1].content[1]") and error.message.startswith(error.param)


def test_an_image_is_taken_in_every_form(mistral, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FIRST)
    wrapped, url_safe = base64.encodebytes(FIRST).decode(), base64.urlsafe_b64encode(FIRST).decode().rstrip("=")
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(FIRST), "detail": "low"}},
        {"type": "image_url", "image_url": f"DATA:image/jpeg;charset=utf-8;base64,{wrapped}"},
        {"type": "input_image", "image_url": f"data:;base64,{url_safe}"},
        {"type": "image", "url": data_url(FIRST).replace("+", "%2B")},
        {"type": "image", "base64": wrapped},
        {"type": "image", "path": path},
        {"type": "image", "image": bytearray(FIRST)},
        {"type": "image_pil", "image_pil": Image.open(path)},
    ]
    _, images = shown(mistral, [{"role": "user", "content": parts}])
    assert images[:-1] == [FIRST] * 7 and files.open_image(images[-1]).tobytes() == picture().tobytes()


def test_a_sideways_photo_gets_the_tokens_of_its_upright_self(mistral):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways, upright = image_file(40, 16, file_format="JPEG", exif=exif), image_file(16, 40)
    first, second = (prepare(mistral, [user_turn(file)]).engine_request for file in (sideways, upright))
    assert first.prompt_token_ids == second.prompt_token_ids


def test_a_file_is_decoded_once_for_each_tenant_and_salt(monkeypatch):
    text, decoded = TextProcessor(vision_config("mistral3")), []
    monkeypatch.setattr(image_tokens, "checked_size", lambda file: decoded.append(file) or files.checked_size(file))
    for tenant, salt, count in [("a", "", 1), ("a", "", 1), ("b", "", 2), ("b", "salt", 3), ("a", "", 3)]:
        prepare(text, [user_turn(FIRST, FIRST)], tenant, cache_salt=salt)
        assert len(decoded) == count


def test_no_file_is_decoded_if_all_together_have_too_many_pixels(mistral, monkeypatch):
    monkeypatch.setattr(image_tokens, "MAX_REQUEST_PIXELS", 2000)
    monkeypatch.setattr(image_tokens, "checked_size", None)
    assert "2,240 pixels together" in refusal(mistral, [user_turn(FIRST, SECOND)]).message


@pytest.mark.parametrize("bad", [b"<svg/>", FIRST[:-40], "http://images.invalid/cat.png"])
def test_an_image_that_cannot_be_read_ends_no_conversation_once_it_cannot_be_taken_back(mistral, bad):
    note, part = "[image omitted: it could not be read]", {"type": "image", "image": bad}
    asked = {"role": "user", "content": [part, {"type": "image", "image": SECOND}]}
    assert refusal(mistral, [asked]).param == "messages[0].content[0]"
    in_result = [user_turn("Look"), calls("a"), asked | {"role": "tool", "tool_call_id": "a"}]
    assert refusal(mistral, in_result).param == "messages[2].content[0]"
    for messages in ([asked, ANSWER, user_turn("And?")], [*in_result, user_turn("Go on")]):
        prompt, files = shown(mistral, messages)
        assert (prompt.count(note), files) == (1, [SECOND])
