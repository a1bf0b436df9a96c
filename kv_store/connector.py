"""What a store must do: a few batched calls on bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from kv_store.spec import StoreSpec

# Both take the item's index in the call. The view is valid only until they return. Neither raises.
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
    """Why one key was not put or got."""

    kind: Literal["missing", "damaged", "refused", "unavailable", "unreadable"]
    detail: str


class StoreError(Exception):
    """The store cannot be used now. The message is one line, and never holds a password."""


class Connector(ABC):
    """One store, seen through one namespace.

    A connector connects on use, and again after a failure. Several threads call it at once. Any call
    raises StoreError if the store is out of reach, or makes no progress for `spec.timeout_s`.
    """

    def __init__(self, spec: StoreSpec) -> None:
        """Does no I/O. Raises ValueError if the URL makes no sense."""
        self.spec = spec

    @abstractmethod
    def put(self, items: Sequence[Item], fill: Fill, ttl_s: float) -> list[Failure | None]:
        """Stores what `fill` writes into a view of each item's size; if it returns False, the item is "unreadable".

        A value appears whole or not at all. A key always has the same value, so one that is there
        already may just be renewed, without `fill`. A "refused" failure names the limit that was met.
        """

    @abstractmethod
    def get(self, items: Sequence[Item], consume: Consume, ttl_s: float) -> list[Failure | None]:
        """Shows each value to `consume`, in order, and renews it. One of another size is "damaged".

        An item may still fail after `consume` has seen it, if the view may have changed meanwhile.
        """

    @abstractmethod
    def touch(self, keys: Sequence[bytes], ttl_s: float) -> list[bool]:
        """Says which keys exist, and lets them live for `ttl_s` from now. Earlier keys count as used later."""

    @abstractmethod
    def delete(self, keys: Sequence[bytes]) -> None:
        """Removes the keys that exist."""

    @abstractmethod
    def scan(self) -> list[Stored]:
        """Lists the namespace's live values, and sweeps what has expired or was left half written."""

    @abstractmethod
    def ping(self) -> None:
        """Returns if the store can be used."""

    @abstractmethod
    def close(self) -> None:
        """Lets go of connections and memory. What is stored stays."""
