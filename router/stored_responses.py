"""The finished responses of the Responses API are kept here, in memory, for all the fronts of a cluster."""

from collections import Counter, OrderedDict
from typing import Literal, Protocol

MAX_STORED_BYTES = 256 * 2**20
ENTRY_OVERHEAD_BYTES = 512
Part = Literal["response", "conversation"]


class StoredResponses(Protocol):
    """Each caller, which is an API key, sees only its own responses. Both parts of one are JSON."""

    async def put(self, caller: bytes, response_id: str, response: bytes, conversation: bytes) -> None:
        """Keep a response with its whole conversation, so that it outlives the responses before it."""

    async def get(self, caller: bytes, response_id: str, part: Part) -> bytes | None:
        """Return a part of a response, and count that as a use."""

    async def delete(self, caller: bytes, response_id: str) -> bool:
        """Drop a response, and tell whether there was one."""


class ResponsesInMemory:
    """When this is full, the caller that holds the most loses its least recently used, so none pushes out the rest."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._entries: dict[bytes, OrderedDict[str, dict[Part, bytes]]] = {}
        self._held_bytes = Counter[bytes]()

    async def put(self, caller: bytes, response_id: str, response: bytes, conversation: bytes) -> None:
        entry: dict[Part, bytes] = {"response": response, "conversation": conversation}
        self._entries.setdefault(caller, OrderedDict())[response_id] = entry
        self._held_bytes[caller] += _size_bytes(entry)
        while self._held_bytes.total() > self._max_bytes:
            ((largest, _),) = self._held_bytes.most_common(1)
            await self.delete(largest, next(iter(self._entries[largest])))

    async def get(self, caller: bytes, response_id: str, part: Part) -> bytes | None:
        if response_id not in (entries := self._entries.get(caller, OrderedDict())):
            return None
        entries.move_to_end(response_id)
        return entries[response_id][part]

    async def delete(self, caller: bytes, response_id: str) -> bool:
        if entry := self._entries.get(caller, OrderedDict()).pop(response_id, None):
            self._held_bytes[caller] -= _size_bytes(entry)
        return entry is not None


def _size_bytes(entry: dict[Part, bytes]) -> int:
    return sum(map(len, entry.values())) + ENTRY_OVERHEAD_BYTES
