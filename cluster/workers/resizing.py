"""Check the sizes that the pools may have, and plan the steps from one pair of sizes to another, with no I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from llm_engine.spec.errors import StartError
from router.autoscaling import OTHER, ScalingTargets
from router.settings import Role

LARGEST_POOL = 128


class ResizeSteps(NamedTuple):
    """The role of each worker that is to be added, to be moved to that role, or to be removed."""

    add: list[Role]
    move_to: list[Role]
    remove: list[Role]


def first_sizes(asked: Mapping[Role, int], embeds: bool) -> dict[Role, int]:
    """Return the sizes at the start. An embedding model has no decode step, so prefill workers are all it needs."""
    return {**asked, "decode": 0} if embeds and asked["prefill"] else dict(asked)


def usable_targets(targets: ScalingTargets | None, embeds: bool) -> ScalingTargets | None:
    """Return what autoscaling aims at. It sizes two pools, so an embedding model has none of it."""
    if embeds and targets and targets.min_workers != targets.max_workers:
        raise StartError(
            "--min-workers and --max-workers bound autoscaling; it sizes two pools, and an embedding model has one, "
            "so leave them out"
        )
    return None if embeds else targets


def check_sizes(
    pools: Mapping[Role, int], disaggregate: str, targets: ScalingTargets | None, embeds: bool = False
) -> None:
    """Raise StartError unless the pools may have these sizes."""
    for role, size in pools.items():
        least = 1 if role == "decode" and not (embeds and pools["prefill"]) else 0
        if not least <= size <= LARGEST_POOL:
            raise StartError(f"--{role} must be from {least} to {LARGEST_POOL}, not {size}")
    if disaggregate == "always" and not pools["prefill"]:
        raise StartError("--disaggregate always needs a prefill worker; raise --prefill")
    if targets and not targets.min_workers <= sum(pools.values()) <= targets.max_workers:
        raise StartError(
            f"--prefill and --decode come to {sum(pools.values())} workers, but --min-workers is "
            f"{targets.min_workers} and --max-workers is {targets.max_workers}"
        )


def plan_resize(now: Mapping[Role, int], wanted: Mapping[Role, int], movable: Mapping[Role, int]) -> ResizeSteps:
    """Plan a resize that moves workers where it can. `movable` counts those of each pool that could change role."""
    steps, lacks = ResizeSteps([], [], []), {role: wanted[role] - now[role] for role in now}
    for role, donor in OTHER.items():
        moves = max(0, min(lacks[role], -lacks[donor], movable[donor]))
        steps.move_to.extend([role] * moves)
        lacks[role] -= moves
        lacks[donor] += moves
    for role, lack in lacks.items():
        (steps.add if lack > 0 else steps.remove).extend([role] * abs(lack))
    return steps
