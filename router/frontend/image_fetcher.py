"""A frontend fetches the images at a chat's URLs, within its budget for bodies."""

from collections import Counter
from collections.abc import Iterable, Sequence

from llm_engine.spec.errors import RequestError
from llm_engine.text.chat_images import ChatImage
from llm_engine.text.image_fetch import remote_images, with_fetched_files
from llm_engine.text.request import Chat
from llm_engine.vision.urls import AllowedHosts
from router.frontend.client_call import ClientCall
from router.frontend.router_client import RouterClient

MAX_FETCHING_CALLS = 64  # of one tenant


class ImageFetcher:
    """One for all the models of a frontend."""

    def __init__(self, allowed_media_domains: Iterable[str], router: RouterClient) -> None:
        self._hosts, self._router = AllowedHosts(allowed_media_domains), router
        self._open_calls: Counter[str] = Counter()  # by tenant

    async def fetch(self, chat: Chat, images: Sequence[ChatImage], call: ClientCall, priority: int | None) -> Chat:
        """Return the chat with the file of each of its `images`, or raise RequestError."""
        if not (remote := remote_images(chat, images)):
            return chat
        call.check_room(self._router, priority)
        tenant = call.caller.tenant
        if self._open_calls[tenant] >= MAX_FETCHING_CALLS:
            raise RequestError("overloaded", "too many requests are waiting for their images' URLs; retry later")
        self._open_calls[tenant] += 1
        try:
            return await with_fetched_files(chat, remote, self._hosts, call.share.take)
        finally:
            self._open_calls[tenant] -= 1
