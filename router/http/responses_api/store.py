"""The response store keeps finished responses in the router's memory, so that a later request can follow them."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from llm_engine.frontend.limits import MAX_BODY_BYTES
from llm_engine.spec.errors import RequestError
from router.http.errors import NotFoundError
from router.http.responses_api.items import Item
from router.http.responses_api.request import ResponsesRequest
from router.http.responses_api.shapes import Response

MAX_STORED_BYTES = 256 * 2**20
ENTRY_OVERHEAD_BYTES = 512


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Return the id of an output item, from which the store can tell its response."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class _Entry(NamedTuple):
    """Both fields are JSON. Each entry has its whole conversation, so it outlives the responses before it."""

    response: bytes
    conversation: bytes

    @property
    def size_bytes(self) -> int:
        return len(self.response) + len(self.conversation) + ENTRY_OVERHEAD_BYTES


class _Output(msgspec.Struct):
    """This reads only the output of a stored response."""

    output: list[Item]


class ResponseStore:
    """Each caller, which is an API key, sees only its own responses.

    When the store is full, the caller that holds the most loses its least recently used, so none can push out the rest.
    """

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._entries: dict[bytes, OrderedDict[str, _Entry]] = {}
        self._held_bytes = Counter[bytes]()

    def put(self, caller: bytes, conversation: Sequence[Item], response: Response) -> None:
        """Keep a response, with the conversation that it answers."""
        entry = _Entry(msgspec.json.encode(response), msgspec.json.encode([*conversation, *response.output]))
        self._entries.setdefault(caller, OrderedDict())[response.id] = entry
        self._held_bytes[caller] += entry.size_bytes
        while self._held_bytes.total() > self._max_bytes:
            ((largest, _),) = self._held_bytes.most_common(1)
            self.delete(largest, next(iter(self._entries[largest])))

    def get(self, caller: bytes, response_id: str) -> msgspec.Raw:
        return msgspec.Raw(self._find(caller, response_id).response)

    def delete(self, caller: bytes, response_id: str) -> None:
        self._held_bytes[caller] -= self._find(caller, response_id).size_bytes
        del self._entries[caller][response_id]

    def conversation(self, caller: bytes, body: ResponsesRequest) -> list[Item]:
        """Return all that a request asks the model to read: what came before it, and its input with no references."""
        items = []
        if body.previous_response_id:
            previous = self._find(caller, body.previous_response_id, "previous_response_id")
            if len(previous.conversation) > MAX_BODY_BYTES:
                message = f"the stored conversation is over the limit of {MAX_BODY_BYTES:,} bytes; send a shorter one"
                raise RequestError("invalid_request", message, "previous_response_id")
            items = msgspec.json.decode(previous.conversation, type=list[Item])
        outputs: dict[str, dict[str | None, Item]] = {}  # Each response that is referred to is decoded once.
        for place, item in enumerate(body.items()):
            if item.kind == "item_reference":
                param = f"input[{place}].id"
                response_id = "resp_" + (item.id or "").partition("_")[2].rpartition("_")[0]
                if response_id not in outputs:
                    stored = msgspec.json.decode(self._find(caller, response_id, param).response, type=_Output)
                    outputs[response_id] = {each.id: each for each in stored.output}
                # Popping it keeps a small body from standing for a huge conversation.
                if item.id not in outputs[response_id]:
                    raise RequestError("invalid_request", f"{param} names no stored item, or names one twice", param)
                item = outputs[response_id].pop(item.id)
            items.append(item)
        return items

    def _find(self, caller: bytes, response_id: str, param: str | None = None) -> _Entry:
        """Return an entry, and count that as a use. `param` is the field that named it, if the URL did not."""
        entries = self._entries.get(caller)
        if not entries or response_id not in entries:
            message = (
                f"the response {response_id!r:.80} was not found: this key did not store it, or it has been dropped"
            )
            if param:
                raise RequestError("invalid_request", f"{param}: {message}; send the whole conversation", param)
            raise NotFoundError(message)
        entries.move_to_end(response_id)
        return entries[response_id]
