"""The calls that a frontend makes to the supervisor for the admin API. A refusal is a CallError."""

from typing import Any, Protocol

from llm_engine.config import Adapter
from router.settings import Role
from worker_link.rpc import Result, RpcCall

NO_WORK = {"running": 0, "waiting": 0, "blocks_held": 0, "blocks_total": 0, "works_as": "", "costs": {}}


class SupervisorClient(Protocol):
    async def call(self, call: RpcCall[Result]) -> Result: ...


class DescribeProcesses(RpcCall[dict[str, Any]], frozen=True):
    """Return the supervisor's part of `clusterctl status --json`."""


class DrainWorker(RpcCall[None], frozen=True):
    worker_id: str


class DrainNode(RpcCall[list[str]], frozen=True):
    node: str  # an address or an id; the result names the workers that it had


class ScalePools(RpcCall[dict[Role, int]], frozen=True):
    prefill: int | None  # None keeps a pool's size
    decode: int | None


class AddAdapter(RpcCall[Adapter], frozen=True):
    name: str
    source: str


class RemoveAdapter(RpcCall[None], frozen=True):
    name: str


def merge_status(processes: dict[str, Any], work: dict[str, Any]) -> dict[str, Any]:
    """Return `clusterctl status --json`, from the supervisor's processes and the routing process's work."""
    attached = {worker["id"]: worker for worker in work["workers"]}
    workers = []
    for worker in processes["workers"]:
        seen = attached.get(worker["id"], {"state": "restarting"})
        # Only a worker that both of them hold to be ready is.
        state = seen["state"] if worker["state"] == "ready" else worker["state"]
        workers.append(worker | NO_WORK | seen | {"state": state})
    stores = [
        tier | server | {"last_error": tier["last_error"] or server["last_error"]}
        for tier, server in zip(work["stores"], processes["stores"], strict=True)
    ]
    degraded = [*work["degraded"], *processes["degraded"]]
    return processes | work | {"workers": workers, "stores": stores, "degraded": degraded}
