"""Finds the connector for a URL."""

from importlib.metadata import entry_points
from urllib.parse import urlsplit

from kv_store.connector import Connector
from kv_store.spec import StoreSpec

ENTRY_POINT_GROUP = "clusterctl.connectors"


def open_connector(spec: StoreSpec) -> Connector:
    """Does not connect yet. Raises ValueError if no connector takes the URL."""
    scheme, installed = urlsplit(spec.url).scheme, entry_points(group=ENTRY_POINT_GROUP)
    if scheme not in installed.names:
        raise ValueError(f"no connector takes {scheme}://; the installed ones are {', '.join(sorted(installed.names))}")
    return installed[scheme].load()(spec)
