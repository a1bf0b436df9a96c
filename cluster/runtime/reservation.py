"""Reserve a Ray node, and GPUs on it, for the ranks of one worker."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.runtime.node_tasks import Node, live_nodes
from cluster.runtime.placement import PlacementRule, worker_resources
from llm_engine.spec.errors import StartError

FIRST_POLL_S, POLL_S = 0.005, 0.05  # A group that fits is placed within a few milliseconds.

_gpu_ids: Any = ray.remote(num_cpus=0, max_retries=0)(lambda: [str(each) for each in ray.get_gpu_ids()])


def suits(node: Node, placement: PlacementRule, degree: int, device: str) -> bool:
    """Tell whether a worker could be placed on this node if it were empty."""
    needs = worker_resources(device) | placement.resources
    fits = all(node["Resources"].get(name, 0) >= degree * each for name, each in needs.items())
    return fits and all(_matches(node["Labels"].get(key), selector) for key, selector in placement.labels.items())


def _matches(label: str | None, selector: str) -> bool:
    """Apply one of Ray's label selectors: `a`, `!a`, `in(a,b)` or `!in(a,b)`. Ray's own matcher is private."""
    values = selector.removeprefix("!").removeprefix("in(").removesuffix(")").split(",")
    return (label in values) != selector.startswith("!")


class Reservation:
    """A placement group with a bundle for each rank, all on one node."""

    node: Node
    gpu_ids: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them on that node

    def __init__(self, name: str, degree: int, placement: PlacementRule, device: str, ranks_per_gpu: int = 1) -> None:
        self.degree, self._name, self._placement = degree, name, placement
        self._resources = worker_resources(device, ranks_per_gpu) | placement.resources
        self._group: PlacementGroup | None = None

    async def place(self, selector: Mapping[str, str], excludes: bool = False) -> None:
        """Wait for a node, or raise StartError. While the group waits, Ray's autoscaler sees it as demand.

        `selector` has labels that the node needs besides the role's. `excludes` says that it leaves nodes out.
        """
        bundle = {resource: each for resource, each in self._resources.items() if each}
        labels, degree, timeout_s = self._placement.labels, self.degree, self._placement.timeout_s
        try:
            self._group = group = placement_group(
                [bundle] * degree, "STRICT_PACK", bundle_label_selector=[{**selector, **labels}] * degree
            )
        except ValueError as error:
            raise StartError(f"Ray refuses the resources or labels of {self._name}: {error}") from error
        poll_s = FIRST_POLL_S
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while (table := await asyncio.to_thread(placement_group_table, group))["state"] != "CREATED":
                    await asyncio.sleep(poll_s)
                    poll_s = min(2 * poll_s, POLL_S)
            return await self._find_node(table["bundles_to_node_id"][0])
        free = await asyncio.to_thread(ray.available_resources)
        sums = ", ".join(f"{degree * each:g} {name} ({free.get(name, 0):g} free)" for name, each in bundle.items())
        tied = "".join(f", labelled {key}={value}" for key, value in labels.items())
        raise StartError(
            f"Ray did not place {self._name} within the --placement-timeout of {timeout_s:g} s: it needs {sums} on "
            f"one node{tied}" + (", other than those drained" if excludes else "")
        )

    def actor_options(self, rank: int) -> dict[str, Any]:
        """Return the options that put an actor into this rank's bundle."""
        assert self._group
        return {
            "namespace": self._group.id.hex(),  # A dead actor's name is not free at once in its own.
            "num_cpus": self._resources["CPU"],
            "num_gpus": self._resources["GPU"],
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, rank),
        }

    async def release(self) -> None:
        if self._group:
            await asyncio.to_thread(remove_placement_group, self._group)
        self._group = None

    async def _find_node(self, node_id: str) -> None:
        """Find the node that Ray has chosen, and its GPUs, which Ray tells only to a task that runs on them."""
        if not (node := (await asyncio.to_thread(live_nodes)).get(node_id)):
            raise StartError("the node that Ray chose has been lost or drained")
        self.node = node
        if share := self._resources["GPU"]:
            places = (PlacementGroupSchedulingStrategy(self._group, rank) for rank in range(self.degree))
            tasks = (
                _gpu_ids.options(name="find_gpu", num_gpus=share, scheduling_strategy=at).remote() for at in places
            )
            try:
                self.gpu_ids = tuple(sorted(each for ids in await asyncio.gather(*tasks) for each in ids))
            except RayError as error:
                raise StartError(f"Ray does not name the GPUs of {self._name}: {type(error).__name__}") from error
