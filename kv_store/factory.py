"""Find the connector for a URL among the installed entry points, and check its store."""

import secrets
from importlib.metadata import entry_points
from urllib.parse import urlsplit

from kv_store.connector import Connector, Failure, Item
from kv_store.spec import StoreSpec

_PROBE_BYTES = 64
_PROBE_TTL_S = 60


def open_connector(spec: StoreSpec) -> Connector:
    """Make the connector, which does not connect yet. Raise ValueError if no connector takes the URL.

    A scheme such as `valkey+sentinel` goes to the connector named `valkey`, unless one has the whole name.
    """
    scheme = urlsplit(spec.url).scheme
    installed = entry_points(group="clusterctl.connectors")
    name = scheme if scheme in installed.names else scheme.partition("+")[0]
    if name not in installed.names:
        raise ValueError(f"no connector takes {scheme}://; the installed ones are {', '.join(sorted(installed.names))}")
    return installed[name].load()(spec)


def probe_store(connector: Connector) -> Failure | None:
    """Write, read, renew and delete one small value, since a store may answer yet keep nothing. Raises StoreError."""
    item = Item(secrets.token_bytes(32), _PROBE_BYTES)
    (failure,) = connector.put([item], _fill_with_zeros, _PROBE_TTL_S)
    failure = failure or connector.get([item], lambda index, value: None, _PROBE_TTL_S)[0]
    connector.touch([item.key], _PROBE_TTL_S)
    connector.delete([item.key])
    return failure


def _fill_with_zeros(index: int, value: memoryview) -> bool:
    value[:] = bytes(len(value))
    return True
