"""The calls that a frontend makes to the supervisor for the admin API. A refusal is a CallError."""

from typing import Any, NamedTuple, Protocol

from llm_engine.config import Adapter
from router.settings import Role
from worker_link.rpc import Result, RpcCall

NO_WORK = {"running": 0, "waiting": 0, "blocks_held": 0, "blocks_total": 0, "works_as": "", "costs": {}}
MODEL_FIGURES = ("counters", "queued", "recent", "bottleneck", "objectives")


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
    model: str  # It may be empty if the cluster has only one.


class AddModel(RpcCall[dict[str, Any]], frozen=True):
    """The result is the model's entry in `clusterctl model list --json`."""

    name: str
    model: str
    flags_json: str


class UpdateModel(RpcCall[dict[str, Any]], frozen=True):
    name: str
    model: str
    flags_json: str


class RollBackModel(RpcCall[dict[str, Any]], frozen=True):
    name: str


class RemoveModel(RpcCall[None], frozen=True):
    name: str


class Reloaded(NamedTuple):
    """What a reload has done, each in a line for the user."""

    changes: list[str]
    notes: list[str]  # on what was left as it is
    needs_restart: list[str]  # the keys whose new values are not in force


class Reload(RpcCall[Reloaded], frozen=True): ...


class AddAdapter(RpcCall[tuple[str, Adapter]], frozen=True):
    """The result has the name of the adapter's model."""

    name: str
    source: str
    model: str  # It may be empty if the cluster has only one.


class RemoveAdapter(RpcCall[None], frozen=True):
    name: str


def merge_status(processes: dict[str, Any], work: dict[str, Any]) -> dict[str, Any]:
    """Return `clusterctl status --json`, from the supervisor's processes and the routing process's work.

    Figures that cannot be summed over the models are those of the first.
    """
    attached = {worker["id"]: worker for model in work["models"].values() for worker in model["workers"]}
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
    # The two answers are from different moments, so a model that has just been added may be in only one.
    models = [
        model | {key: figures[key] for key in MODEL_FIGURES}
        for model in processes["models"]
        if (figures := work["models"].get(model["name"]))
    ]
    first = models[0] if models else next(iter(work["models"].values()))
    return processes | {
        **{key: first[key] for key in MODEL_FIGURES},
        "models": models,
        "workers": workers,
        "stores": stores,
        "counters": work["counters"],
        "queued": sum(model["queued"] for model in work["models"].values()),
        "degraded": [*work["degraded"], *processes["degraded"]],
    }
