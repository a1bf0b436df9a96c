"""Fetch the files of a chat's images, for the frontends and `LLM` alike."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from llm_engine.spec.errors import RequestError
from llm_engine.text.chat_images import ChatImage, reading
from llm_engine.text.limits import MAX_IMAGE_BODY_BYTES
from llm_engine.text.request import Chat
from llm_engine.vision import urls

FETCHES_AT_ONCE = 4  # for one request


def remote_images(chat: Chat, images: Sequence[ChatImage]) -> list[ChatImage]:
    """Return the last image with each URL whose file did not come with the chat."""
    remote = {image.url: image for image in images if not (urls.is_data_url(image.url) or image.url in chat.files)}
    return list(remote.values())


async def with_fetched_files(
    chat: Chat, remote: Sequence[ChatImage], hosts: urls.AllowedHosts, on_bytes: Callable[[int], None] = lambda _: None
) -> Chat:
    """Return the chat with the files of these images, or raise RequestError if a new one cannot be fetched."""
    for image in remote:
        with reading(image):
            hosts.check(image.url)
    deadline = asyncio.get_running_loop().time() + urls.FETCH_TIMEOUT_S
    files, waiting, total_bytes = dict(chat.files), iter(remote), 0

    def count(size_bytes: int) -> None:
        nonlocal total_bytes
        total_bytes += size_bytes
        if total_bytes > MAX_IMAGE_BODY_BYTES:
            message = f"the images at the request's URLs are over the limit of {MAX_IMAGE_BODY_BYTES:,} bytes together"
            raise RequestError("request_too_large", f"{message}; send fewer")
        on_bytes(size_bytes)

    async def fetch_waiting() -> None:
        for image in waiting:
            with reading(image):
                files[image.url] = await urls.fetch(image.url, hosts, deadline, count)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(FETCHES_AT_ONCE):
                group.create_task(fetch_waiting())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return replace(chat, files=files)
