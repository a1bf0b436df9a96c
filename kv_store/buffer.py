"""Move chunks into and out of one store, and report whatever goes wrong as the failure of a chunk."""

import logging
import time
from collections.abc import Callable, Sequence

from kv_store import chunk_format
from kv_store.connector import Connector, Failure, Item, StoreError
from kv_store.keys import Chunk

logger = logging.getLogger(__name__)

PAUSE_S = 0.5
"""After a store error, a buffer fails every call for this long. The router must avoid the store for as long."""


class KVBuffer:
    """The chunks of one store, for any thread. Callbacks run on the calling thread, and must not keep their views."""

    def __init__(self, connector: Connector, ttl_s: float) -> None:
        self._connector = connector
        self._ttl_s = ttl_s
        self._outage: Failure | None = None
        self._outage_ends_at = 0.0

    def put(self, chunks: Sequence[Chunk], fill: Callable[[Chunk, memoryview], bool]) -> list[Failure | None]:
        """Store the payloads that `fill` writes. `fill` may be skipped for a chunk that the store already has."""

        def fill_value(index: int, value: memoryview) -> bool:
            try:
                if not fill(chunks[index], chunk_format.payload_of(value)):
                    return False
            except Exception:
                logger.exception("could not read a chunk's KV")
                return False
            chunk_format.write_header(chunks[index].key, value)
            return True

        return self._call(chunks, lambda items: self._connector.put(items, fill_value, self._ttl_s))

    def get(self, chunks: Sequence[Chunk], consume: Callable[[Chunk, memoryview], None]) -> list[Failure | None]:
        """Pass each intact payload to `consume`. Only the result says whether what `consume` saw may be used."""
        checks: list[Failure | None] = [Failure("missing", "the store returned nothing")] * len(chunks)

        def consume_value(index: int, value: memoryview) -> None:
            checks[index] = chunk_format.check(chunks[index].key, value)
            try:
                if checks[index] is None:
                    consume(chunks[index], chunk_format.payload_of(value))
            except Exception as error:
                logger.exception("could not load a chunk's KV")
                checks[index] = Failure("unreadable", f"could not load the chunk: {error}")

        failures = self._call(chunks, lambda items: self._connector.get(items, consume_value, self._ttl_s))
        return [failure or check for failure, check in zip(failures, checks, strict=True)]

    def _call(
        self, chunks: Sequence[Chunk], call: Callable[[list[Item]], list[Failure | None]]
    ) -> list[Failure | None]:
        # Chunks that queued up behind a timeout must not each wait out another.
        if self._outage and time.monotonic() < self._outage_ends_at:
            return [self._outage] * len(chunks)
        try:
            return call([Item(chunk.key, chunk_format.stored_bytes(chunk.payload_bytes)) for chunk in chunks])
        except StoreError as error:
            failure = Failure("unavailable", str(error))
        except Exception as error:
            logger.exception("the %s connector failed", self._connector.spec.kind)
            failure = Failure("unavailable", f"the connector raised {type(error).__name__}")
        self._outage = failure
        self._outage_ends_at = time.monotonic() + PAUSE_S
        return [failure] * len(chunks)
