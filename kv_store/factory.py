"""Find the connector for a URL among the installed entry points."""

from importlib.metadata import entry_points
from urllib.parse import urlsplit

from kv_store.connector import Connector
from kv_store.spec import StoreSpec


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
