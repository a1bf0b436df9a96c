"""Check a store by writing to it, since a store that answers may still refuse to keep a value."""

import secrets

from kv_store.connector import Connector, Failure, Item

_PROBE_BYTES = 64
_PROBE_TTL_S = 60


def probe_store(connector: Connector) -> Failure | None:
    """Write, read, renew and delete one small value, and return why it was not kept. This can raise StoreError."""
    item = Item(secrets.token_bytes(32), _PROBE_BYTES)
    (failure,) = connector.put([item], _fill_with_zeros, _PROBE_TTL_S)
    failure = failure or connector.get([item], lambda index, value: None, _PROBE_TTL_S)[0]
    connector.touch([item.key], _PROBE_TTL_S)
    connector.delete([item.key])
    return failure


def _fill_with_zeros(index: int, value: memoryview) -> bool:
    value[:] = bytes(len(value))
    return True
