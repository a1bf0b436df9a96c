"""Which of a chat's images the model is shown, and what stands for the others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from llm_engine.spec.errors import RequestError
from llm_engine.text.image_marks import image_mark
from llm_engine.text.messages import PART_SEPARATOR, ContentPart, Message, unanswered_message
from llm_engine.text.request import Chat

OLD_IMAGE_NOTE = "[image omitted: only the newest images are shown]"
UNREADABLE_NOTE = "[image omitted: it could not be read]"


class ChatImage(NamedTuple):
    """One image part of a chat."""

    message: int
    part: int
    url: str
    param: str  # the part's name in the request
    is_new: bool  # It is in the user's last message, or in the tool results that end the chat.


@contextmanager
def naming_part(param: str) -> Iterator[None]:
    """Put a part's name into the refusals of its image."""
    try:
        yield
    except RequestError as error:
        raise RequestError(error.code, f"{param}: {error.message}", param, error.retry_after_s) from None


@contextmanager
def reading(image: ChatImage) -> Iterator[None]:
    """Refuse a faulty image by its part's name if it is new. For any other, skip the rest of the block.

    A client cannot take its history back, so a refusal of an old image would end its conversation for good.
    """
    try:
        with naming_part(image.param):
            yield
    except RequestError as error:
        if image.is_new or error.code != "invalid_request":
            raise


def shown_images(chat: Chat, messages: Sequence[Message], max_images: int) -> list[ChatImage]:
    """Return the newest `max_images` images of a chat whose `messages` have been read. Raise RequestError."""
    unanswered = unanswered_message(messages)
    last_turn = max((index for index, message in enumerate(messages) if message.role != "tool"), default=-1)
    new_messages = {unanswered, *range(last_turn + 1, len(messages))}
    images = [
        ChatImage(index, part_index, part.url, chat.part_param(index, part_index), index in new_messages)
        for index, message in enumerate(messages)
        for part_index, part in enumerate(message.parts)
        if part.is_image
    ]
    for image in images:
        if messages[image.message].role not in ("user", "tool"):
            raise _refusal(image, "an image may stand only in a user's message or a tool's result; move it there")
        # An earlier one may come from a stored response, which keeps only the newest files.
        if not image.url and image.is_new:
            raise _refusal(image, "the image has no data and no URL; send one, since there are no uploaded files")
    if len(new := [image for image in images if image.message == unanswered]) > max_images:
        problem = f"the message has {len(new):,} images but the limit is {max_images:,}"
        raise _refusal(new[max_images], f"{problem}; send fewer, or raise --max-images")
    return [image for image in images if image.url][-max_images:]


def with_image_marks(
    messages: Sequence[Message], newest: Sequence[ChatImage], readable: Sequence[ChatImage]
) -> list[Message]:
    """Return the messages with a mark for each of the `newest` images that is `readable`, and notes for the others."""
    marks: list[dict[int, str]] = [{} for _ in messages]
    notes: list[dict[int, str]] = [{} for _ in messages]
    for image in newest:
        notes[image.message][image.part] = UNREADABLE_NOTE
    for number, image in enumerate(readable):
        marks[image.message][image.part] = image_mark(number)
    return [
        replace(message, content=_marked_text(message.parts, own_marks, own_notes)) if message.has_images else message
        for message, own_marks, own_notes in zip(messages, marks, notes, strict=True)
    ]


def _marked_text(parts: Sequence[ContentPart], marks: dict[int, str], notes: dict[int, str]) -> str:
    """Join the parts. What stands between an image and its neighbours is the template's to choose."""
    pieces = []
    for index, part in enumerate(parts):
        if index and index not in marks and index - 1 not in marks:
            pieces.append(PART_SEPARATOR)
        pieces.append(marks.get(index) or notes.get(index, OLD_IMAGE_NOTE) if part.is_image else part.shown_text)
    return "".join(pieces)


def _refusal(image: ChatImage, problem: str) -> RequestError:
    return RequestError("invalid_request", f"{image.param}: {problem}", image.param)
