"""The calls between the supervisor and the router's processes, and the record that each process starts from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kv_store.spec import StoreSpec
from router.catalog import Catalog
from router.frontend.settings import FrontendSettings
from router.settings import CacheSettings, Role
from router.stats.recent import Recent
from router.stats.status import ObjectivesStatus
from worker_link.rpc import RpcCall

MetricSample = tuple[str, str, dict[str, str], float]  # name, meaning, labels, value


@dataclass(frozen=True)
class RouterSetup:
    """The routing process, the frontends and each of their replacements start from this record."""

    frontend: FrontendSettings
    stores: tuple[StoreSpec, ...]
    cache: CacheSettings
    secret: str = field(repr=False)
    log_folder: str
    run_folder: str  # Only the cluster's user can enter it.
    proxied: tuple[int, ...]  # the stores on other hosts, which the routing process reaches through the supervisor

    @property
    def socket_path(self) -> str:
        """The routing process listens here for the frontends."""
        return f"{self.run_folder}/router.sock"

    @property
    def totals_folder(self) -> Path:
        return Path(self.run_folder, "totals")


class Attachment(NamedTuple):
    """What the routing process needs to connect to a worker."""

    deployment_id: str
    role: Role
    host: str
    port: int
    unreachable: tuple[int, ...]  # the stores that its host cannot use


class SetCatalog(RpcCall[None], frozen=True):
    """The supervisor makes this call to the routing process, and to each frontend."""

    catalog: Catalog


# The supervisor calls the routing process.


class StartRouter(RpcCall[None], frozen=True):
    setup: RouterSetup
    catalog: Catalog
    workers: dict[str, Attachment]  # those that an earlier routing process had


class AttachWorker(RpcCall[None], frozen=True):
    worker_id: str
    attachment: Attachment


class DetachWorker(RpcCall[None], frozen=True):
    worker_id: str
    cause: str


class EmptyWorker(RpcCall[None], frozen=True):
    worker_id: str
    for_good: bool  # It is not going to be replaced, so its absence is no fault.


class ReassignWorker(RpcCall[None], frozen=True):
    worker_id: str
    new_id: str
    role: Role


class TryOut(RpcCall[None], frozen=True):
    deployment_id: str


class GetIdleTimes(RpcCall[dict[str, float]], frozen=True):
    """Return for how many seconds each deployment has been idle, if it is."""


class PutToSleep(RpcCall[bool], frozen=True):
    deployment_id: str
    after_idle_s: float


class GetRecent(RpcCall[Recent], frozen=True):
    deployment_id: str


class GetObjectives(RpcCall[ObjectivesStatus], frozen=True):
    deployment_id: str


class GetMetricSamples(RpcCall[list[MetricSample]], frozen=True): ...


class StopRouter(RpcCall[None], frozen=True): ...


# The supervisor calls a frontend.


class StartFrontend(RpcCall[None], frozen=True):
    name: str
    setup: RouterSetup
    catalog: Catalog


class OpenPorts(RpcCall[None], frozen=True): ...


class GetInUse(RpcCall[dict[str, set[str]]], frozen=True):
    """Return the deployments that have open calls, each with the adapters that those have or may yet get."""


class StopFrontend(RpcCall[None], frozen=True):
    delay_s: float  # for which it fails readiness, but still admits requests
    grace_s: float  # for which its requests may then run


# The routing process calls the supervisor.


class ReplaceLostWorker(RpcCall[None], frozen=True):
    worker_id: str
    cause: str


class WakeDeployment(RpcCall[None], frozen=True):
    deployment_id: str
