"""`Cluster` starts and stops a cluster from Python, as `clusterctl up` and `clusterctl down` do."""

import logging
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from clusterctl.errors import UsageError
from clusterctl.launch.config import make_launch_spec
from clusterctl.launch.launcher import Launch
from clusterctl.launch.state import Endpoint
from clusterctl.launch.values import located_adapter
from llm_engine.spec.errors import StartError

if TYPE_CHECKING:
    from clusterctl.sdk.admin_client import AdminClient
    from clusterctl.sdk.client import Client

logger = logging.getLogger("clusterctl")
Model = str | os.PathLike[str]  # a hub id, a folder or a GGUF file


class Cluster:
    """A cluster that serves while the `with` block runs, and never outlives this process.

    The keyword arguments are the flags of `clusterctl up`, with underscores: `Cluster(decode=2, http_port=0)`.
    `model` may be a list, and `models` a list of dicts with each model's own flags.
    A wrong argument raises UsageError, and a failed start StartError. Progress goes to the logger "clusterctl".
    """

    grpc_address: str
    http_url: str
    dashboard_url: str
    metrics_url: str | None  # None without `metrics_port`
    endpoint: Endpoint

    def __init__(
        self, model: Model | Sequence[Model] | None = None, *, config: str | Path | None = None, **flags: object
    ) -> None:
        self._spec = make_launch_spec(flags if model is None else {"model": model, **flags}, config)
        self._scope: ExitStack | None = None
        self.name = self._spec.options.name

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        """Start the cluster, and return once it serves."""
        with ExitStack() as scope:
            launch = scope.enter_context(Launch(self._spec))
            for event in launch.events():
                if event.kind == "ready":
                    break
                logger.info("%s", event.text)
            serving = launch.serving()
            self.grpc_address, self.http_url, self.dashboard_url = serving.grpc, serving.http, serving.dashboard
            self.metrics_url = serving.metrics
            self.endpoint = launch.folder.endpoint()
            follower = threading.Thread(target=_follow, args=(launch,), name="clusterctl events", daemon=True)
            follower.start()
            scope.callback(follower.join)
            scope.callback(launch.stop)
            self._scope = scope.pop_all()
        return self

    def stop(self) -> None:
        """Let streams finish, as `clusterctl down` does, and return when no process is left."""
        if scope := self._scope:
            self._scope = None
            scope.close()

    def client(self) -> "Client":
        """Return a new client of this cluster, with its key and certificate."""
        from clusterctl.sdk.client import Client

        endpoint = self._running()
        return Client(endpoint.grpc, api_key=endpoint.admin_key, tls_cert=endpoint.tls_cert)

    def status(self) -> dict[str, Any]:
        """Return what `clusterctl status --json` prints."""
        with self._admin() as admin:
            return admin.status()

    def requests(self, *, tenant: str | None = None, slowest: bool = False) -> list[dict[str, Any]]:
        """Return what `clusterctl requests --json` prints."""
        with self._admin() as admin:
            return admin.requests(tenant)["slowest" if slowest else "requests"]

    def cancel(self, request_id: str = "", *, tenant: str = "") -> list[str]:
        """Cancel a request, or all of a tenant's, as `clusterctl cancel` does. Return the ids of those cancelled."""
        with self._admin() as admin:
            return admin.cancel(request_id, tenant)["ids"]

    def add_model(self, name: str, model: Model, **flags: object) -> dict[str, Any]:
        """Serve one more model, as `clusterctl model add` does, and return its entry of `list_models`.

        A refusal raises RequestError, here and in the next methods.
        """
        with self._admin() as admin:
            return admin.add_model(name, model, flags)

    def update_model(self, name: str, model: Model | None = None, **flags: object) -> dict[str, Any]:
        """Return once new requests for this name get the new weights, or fail and change nothing."""
        with self._admin() as admin:
            return admin.update_model(name, model, flags)

    def rollback_model(self, name: str) -> dict[str, Any]:
        """Return once new requests get what this name had before its last update or rollback."""
        with self._admin() as admin:
            return admin.rollback_model(name)

    def remove_model(self, name: str) -> None:
        """Stop serving a model. Its open streams finish."""
        with self._admin() as admin:
            admin.remove_model(name)

    def list_models(self) -> list[dict[str, Any]]:
        """Return what `clusterctl model list --json` prints."""
        with self._admin() as admin:
            return admin.models()

    def reload(self) -> dict[str, list[str]]:
        """Apply the config file again, and return its `changes`, `notes` and the keys that `needs_restart` lists."""
        with self._admin() as admin:
            return admin.reload()

    def scale(self, *, prefill: int | None = None, decode: int | None = None, model: str = "") -> None:
        """Return once a model's pools have these sizes, as `clusterctl scale` does. A refusal raises RequestError."""
        with self._admin() as admin:
            admin.scale(prefill, decode, model)

    def add_lora(self, name: str, path: str | Path, *, model: str = "") -> None:
        """Serve a LoRA adapter under a name, as `clusterctl lora add` does. A refusal raises RequestError."""
        with self._admin() as admin:
            admin.add_adapter(*located_adapter(f"{name}={path}", Path.cwd()), model)

    def remove_lora(self, name: str) -> None:
        """Stop serving a LoRA adapter, as `clusterctl lora remove` does. A refusal raises RequestError."""
        with self._admin() as admin:
            admin.remove_adapter(name)

    def _admin(self) -> "AdminClient":
        from clusterctl.sdk.admin_client import AdminClient

        return AdminClient(self._running())

    def _running(self) -> Endpoint:
        if not self._scope:
            raise UsageError("this Cluster is not running; use it in a `with` block, or call start()")
        return self.endpoint


def _follow(launch: Launch) -> None:
    """Log the cluster's events until it ends."""
    try:
        for event in launch.events():
            logger.info("%s", event.text)
    except StartError as error:
        logger.error("%s", error)
