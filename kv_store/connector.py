"""What a store must offer: a few batched calls on bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from kv_store.spec import StoreSpec

# Both callbacks take the item's index in the call. The view is valid only until they return. Neither raises.
Fill = Callable[[int, memoryview], bool]
Consume = Callable[[int, memoryview], None]


class Item(NamedTuple):
    key: bytes  # 32 bytes
    size_bytes: int


class Stored(NamedTuple):
    key: bytes
    size_bytes: int
    last_use: float  # seconds since the epoch


class Failure(NamedTuple):
    """Why one key was not written or read."""

    kind: Literal["missing", "damaged", "refused", "unavailable", "unreadable"]
    detail: str


class StoreError(Exception):
    """The store cannot be used now. The message is one line, and never holds a password."""


class Connector(ABC):
    """Access to one namespace of one store.

    A connector connects on use, and again after a failure. Several threads call it at once. Any call
    raises StoreError if the store is out of reach, or makes no progress for `spec.timeout_s`.
    """

    def __init__(self, spec: StoreSpec) -> None:
        """Check the URL without any I/O, and raise ValueError if it is not valid."""
        self.spec = spec

    @abstractmethod
    def put(self, items: Sequence[Item], fill: Fill, ttl_s: float) -> list[Failure | None]:
        """Store what `fill` writes into a view of each item's size; if it returns False, the item is "unreadable".

        A value appears whole or not at all. A key always has the same value, so one that is there
        already may just be renewed, without `fill`. A "refused" failure names the limit that was met.
        """

    @abstractmethod
    def get(self, items: Sequence[Item], consume: Consume, ttl_s: float) -> list[Failure | None]:
        """Pass each value to `consume`, in order, and renew it. A value of another size is "damaged".

        An item may still fail after `consume` has seen it, if the view may have changed meanwhile.
        """

    @abstractmethod
    def touch(self, keys: Sequence[bytes], ttl_s: float) -> list[bool]:
        """Return which keys exist, and make them expire `ttl_s` from now. Earlier keys count as used later."""

    @abstractmethod
    def delete(self, keys: Sequence[bytes]) -> None:
        """Remove the keys that exist."""

    @abstractmethod
    def scan(self) -> list[Stored]:
        """List the namespace's live values, and remove what has expired or was left half written."""

    @abstractmethod
    def ping(self) -> None:
        """Return if the store can be used, writes included. The router calls this twice a second."""

    def memory_limit_bytes(self) -> int | None:
        """Return the server's memory limit, or None if it has none or does not tell."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Release the connections and memory. The stored values stay."""
