"""The failures that the built-in connectors have in common."""

from kv_store.connector import Failure, Item, StoreError
from kv_store.spec import StoreSpec

MISSING = Failure("missing", "the store does not have the chunk")
UNREADABLE = Failure("unreadable", "the chunk's KV could not be read")


def wrong_size(size_bytes: int, item: Item) -> Failure:
    return Failure("damaged", f"the chunk has {size_bytes:,} bytes instead of {item.size_bytes:,}")


def unavailable(spec: StoreSpec, error: BaseException) -> StoreError:
    if isinstance(error, TimeoutError):
        return StoreError(f"{spec.url} did not answer within {spec.timeout_s:g} s")
    return StoreError(f"{spec.url}: {getattr(error, 'strerror', None) or error}")
