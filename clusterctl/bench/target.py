"""Find the server to measure: the one at a URL, or a cluster of ours."""

import os
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from clusterctl.bench.client import Server, printable
from clusterctl.errors import UsageError
from clusterctl.launch.state import locate
from clusterctl.sdk.admin_client import AdminClient

KEY_VARIABLE = "CLUSTERCTL_BENCH_KEY"  # its own, so that a cluster's keys never go to another server


def server_at(url: str, model: str | None) -> Server:
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.username is not None or parts.query or parts.fragment:
        raise UsageError(f"--url must look like http://127.0.0.1:8000; a key goes in ${KEY_VARIABLE}")
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"${KEY_VARIABLE} must be one key, in printable ASCII")
    return Server(parts.geturl().rstrip("/").removesuffix("/v1"), model, key, os.environ.get("CLUSTERCTL_TLS_CERT"))


def cluster_server(name: str, address: str | None, model: str | None) -> Server:
    endpoint = locate(name, address)
    if (url := endpoint.http) is None:
        with AdminClient(endpoint) as admin:
            own = urlsplit(admin.status()["endpoints"]["http"])
        # The cluster knows the address that it listens on, which need not be the one that reaches it.
        url = f"{own.scheme}://{endpoint.grpc.rpartition(':')[0]}:{own.port}"
    return Server(url, model, endpoint.admin_key, endpoint.tls_cert, pins_cert=endpoint.http is not None)


def described_cluster(name: str, address: str | None, model: str | None) -> Server:
    """Find a cluster, with the description of it that a report gives."""
    with AdminClient(locate(name, address)) as admin:
        return replace(cluster_server(name, address, model), cluster=describe_cluster(admin.status(), model))


def describe_cluster(status: dict[str, Any], model: str | None = None) -> str:
    """Summarise a cluster's status, as far as it concerns the model that is measured."""
    workers, engine = status["workers"], status["engine"]
    if len(models := status.get("models", [])) > 1:
        own = next((each for each in models if model in (*each["names"], *each["adapters"])), models[0])
        workers, engine = [each for each in workers if each["model"] == own["name"]], own["engine"]
    roles, hosts = [each["role"] for each in workers], {each["host"] for each in workers}
    parts = [
        f"{roles.count('prefill')} prefill and {roles.count('decode')} decode workers on "
        + ("one host" if len(hosts) == 1 else f"{len(hosts)} hosts"),
        "stores: " + ", ".join(store["kind"] for store in status["stores"]),
        f"the {engine['path']} path, with quantization {engine['quantization']}",
    ]
    return printable("; ".join(parts))
