"""Check the files of a chat's images, and put their tokens into its prompt."""

import re
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llm_engine.spec.errors import RequestError
from llm_engine.spec.images import PromptImage, Vision
from llm_engine.text.chat_images import ChatImage, reading
from llm_engine.text.image_marks import lost_image, split_at_marks
from llm_engine.text.limits import MAX_REQUEST_PIXELS
from llm_engine.text.tokenizer import Tokenizer
from llm_engine.vision.files import checked_size, stated_size
from llm_engine.vision.layout import ImageLayout, image_layout
from llm_engine.vision.urls import read_data_url

REMEMBERED_FILES = 2**14
_DECODING = threading.Semaphore(2)  # So many decoded images are in memory at once, however many models there are.


class CheckedImage(NamedTuple):
    """An image whose file can be decoded."""

    file: bytes
    digest: bytes
    layout: ImageLayout


@contextmanager
def counting_images(layouts: Sequence[ImageLayout]) -> Iterator[None]:
    """Add what the images take to the refusal of a prompt that is too long."""
    try:
        yield
    except RequestError as error:
        if error.code != "context_length_exceeded" or not layouts:
            raise
        subject = "Its image takes" if len(layouts) == 1 else f"Its {len(layouts):,} images take"
        message = f"{error.message}. {subject} {sum(layout.tokens for layout in layouts):,} tokens"
        raise RequestError(error.code, message, error.param) from None


class ImageProcessor:
    """The images of one model's chats. It is thread-safe.

    It decodes each file only once, since an agent sends all its images again at every turn.
    """

    def __init__(self, vision: Vision, tokenizer: Tokenizer) -> None:
        self._vision = vision
        self._reserved = {vision.placeholder, tokenizer.token_text(vision.token_id)} - {""}
        self._sizes: OrderedDict[tuple[Hashable, bytes], tuple[int, int]] = OrderedDict()  # the least recent first
        self._lock = threading.Lock()

    def check(
        self, images: Sequence[ChatImage], files: Mapping[str, bytes], owner: Hashable, max_tokens: int
    ) -> dict[ChatImage, CheckedImage]:
        """Return a request's readable images, or refuse it. None is decoded unless together they are within the limits.

        `files` has those that are not data URLs. What one `owner` has sent makes no other's request faster.
        """
        read, layouts, pixels = {}, [], 0
        for image in images:
            with reading(image):
                file = files[image.url] if image.url in files else read_data_url(image.url)
                width, height = stated_size(file)
                layouts.append(image_layout(self._vision, width, height))
                read[image] = file
                pixels += width * height
        if pixels > MAX_REQUEST_PIXELS:
            message = f"the images have {pixels:,} pixels together but the limit is {MAX_REQUEST_PIXELS:,}"
            raise RequestError("invalid_request", f"{message}; scale them down", "messages")
        if sum(layout.tokens for layout in layouts) > max_tokens:
            remedy = "send fewer or smaller images, or raise --max-model-len if the model allows"
            message = f"prompt is over the limit of {max_tokens:,} tokens; {remedy}"
            with counting_images(layouts):
                raise RequestError("context_length_exceeded", message, "messages")
        checked = {}
        for image, file in read.items():
            with reading(image):
                checked[image] = self._decode(file, owner)
        return checked

    def _decode(self, file: bytes, owner: Hashable) -> CheckedImage:
        digest = self._vision.digest(file)
        key = owner, digest
        if (size := self._sizes.get(key)) is None:
            with _DECODING:
                size = checked_size(file)
        layout = image_layout(self._vision, *size)
        with self._lock:
            self._sizes[key] = size
            self._sizes.move_to_end(key)
            if len(self._sizes) > REMEMBERED_FILES:
                self._sizes.popitem(last=False)
        return CheckedImage(file, digest, layout)

    def write(self, marked: str, images: Sequence[CheckedImage]) -> tuple[str, list[int], list[CheckedImage]]:
        """Return a rendered chat with each image's tokens for its mark, its cuts, and the images in their order there.

        A cut is an offset within a placeholder or an image token that a user typed. In two halves, that is plain text.
        """
        texts, numbers = split_at_marks(marked)
        if sorted(numbers) != list(range(len(images))):
            raise lost_image()
        ordered = [images[number] for number in numbers]
        prompt, cuts = "", set[int]()
        for image_text, text in zip(["", *(image.layout.text for image in ordered)], texts, strict=True):
            prompt += image_text
            for reserved in self._reserved:
                cuts.update(len(prompt) + typed.start() + 1 for typed in re.finditer(re.escape(reserved), text))
            prompt += text
        return prompt, sorted(cuts), ordered

    def locate(self, token_ids: Sequence[int], images: Sequence[CheckedImage]) -> tuple[PromptImage, ...]:
        """Return where the images stand among the ids of what `write` gave."""
        if not images:
            return ()
        positions = [position for position, token_id in enumerate(token_ids) if token_id == self._vision.token_id]
        if len(positions) != sum(image.layout.tokens for image in images):
            message = "the tokenizer does not give the model's image tokens; serve the model with its own tokenizer"
            raise RequestError("invalid_request", message, "messages")
        located, first = [], 0
        for _, digest, layout in images:
            start, last = positions[first], positions[first + layout.tokens - 1]
            located.append(PromptImage(digest, start, last + 1, layout.tokens, layout.columns))
            first += layout.tokens
        return tuple(located)
