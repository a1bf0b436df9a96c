"""List Ray's nodes, and run a function on one of them."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from llm_engine.spec.errors import StartError

T = TypeVar("T")
Node = dict[str, Any]  # as `ray.nodes` lists it

_task: Any = ray.remote(num_cpus=0, max_retries=0)(lambda function, *arguments: function(*arguments))
_last_task: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(lambda function, *arguments: function(*arguments))


def live_nodes() -> dict[str, Node]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def own_node() -> Node:
    return live_nodes()[ray.get_runtime_context().get_node_id()]


def session_folder(node: Node) -> Path:
    """Return the folder of Ray's own files on that node, which the host's owner already cleans up."""
    return Path(node["RayletSocketName"]).parents[1]


def address_of(node: Node) -> str:
    return node["NodeManagerAddress"]


async def run_on(node: Node, function: Callable[..., T], *arguments: object, then_exit: bool = False) -> T:
    """Return the function's result, or raise StartError. With `then_exit`, its process gives back its memory."""
    here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    task = (_last_task if then_exit else _task).options(name=function.__name__, scheduling_strategy=here)
    return await result_from(address_of(node), task.remote(function, *arguments))


async def result_from(address: str, call: Awaitable[T]) -> T:
    """Return the result of a Ray call that runs at `address`, or raise StartError."""
    try:
        return await call
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else f"Ray says {type(error).__name__}"
        raise StartError(f"the host {address} cannot be used: {cause}") from error
