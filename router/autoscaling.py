"""The autoscaling policy sizes the two pools for the latency objectives. It does no I/O, and has no clock."""

from collections import deque
from dataclasses import dataclass
from math import ceil, inf
from typing import NamedTuple

from router.settings import Role
from router.stats.recent import SATURATED, WINDOW_S, Recent, find_bottleneck

SETTLE_S = WINDOW_S + 2
"""This long after a change, the measurements are all of the new sizes."""
SHORT_FOR_S = 5.0
SHRINK_AFTER_S = 120.0
AIM = 0.8
"""Plans aim at this share of a limit, which leaves room for bursts."""
DEAD_BAND = 1.1
"""A pool that gives up a worker must remain this much better off than the other, so that none moves back."""
REMOVAL_BAND = 1.5
"""The band for removing a worker is wider, since starting a worker again takes far longer than moving one."""
LARGEST_CHANGE = 0.25
"""One plan adds or removes at most this share of the workers. It moves up to half of a pool."""
CATCH_UP_S = 30.0
SMALL_LOAD = 0.25
"""Below this decode load, more workers would hardly shorten a step, even if the objective is missed."""
OTHER: dict[Role, Role] = {"prefill": "decode", "decode": "prefill"}


@dataclass(frozen=True)
class ScalingTargets:
    """The TTFT and inter-token latency to meet, and the bounds on the number of workers."""

    ttft_s: float | None  # for nine requests in ten
    tpot_s: float | None  # for a request's mean gap between tokens
    min_workers: int  # of both pools together
    max_workers: int
    itl_s: float | None = None  # for the mean of a request's slowest tenth of gaps


class ScalingPlan(NamedTuple):
    """The size that each pool should have, and the reason that users see."""

    pools: dict[Role, int]
    reason: str


class AutoscalingPolicy:
    """A policy that grows a pool that has been short for seconds, and shrinks one long spare."""

    def __init__(self, targets: ScalingTargets) -> None:
        self._targets = targets
        self._pools: dict[Role, int] = {}
        self._since_s = 0.0
        self._needs: deque[tuple[float, dict[Role, float]]] = deque()  # since the pools last changed

    def decide(self, now_s: float, recent: Recent) -> ScalingPlan | None:
        """Return a plan, or None to change nothing. Call this every second or two, unless a worker is missing."""
        pools: dict[Role, int] = {"prefill": recent.prefill.workers, "decode": recent.decode.workers}
        if pools != self._pools:
            self._pools, self._since_s = pools, now_s
            self._needs.clear()
        self._needs.append((now_s, workers_needed(recent, self._targets)))
        while self._needs[0][0] < now_s - SHRINK_AFTER_S:
            self._needs.popleft()
        plan = self._grow(now_s) if now_s - self._since_s >= SETTLE_S else None
        if not plan and now_s - self._since_s >= SHRINK_AFTER_S:
            plan = self._shrink()
        if plan:
            self._pools = {}  # whether or not it is carried out, the next plan rests on new measurements
        return plan

    def _grow(self, now_s: float) -> ScalingPlan | None:
        """Move workers to the pool that is short, and add what is still missing."""
        lately = [needs for at_s, needs in self._needs if at_s >= now_s - SHORT_FOR_S]
        pools, least = self._pools.copy(), {role: min(needs[role] for needs in lately) for role in OTHER}
        short = max(pools, key=lambda role: least[role] / max(1, pools[role]))
        need, donor = least[short], OTHER[short]
        if need <= pools[short]:
            return None
        donor_need = DEAD_BAND * max(needs[donor] for needs in lately)
        room = self._targets.max_workers - sum(pools.values())
        # A saturated pool hides how much it lacks. Moves are cheap, so they go on until the two have like headroom.
        # The donor is left short only if no worker can be added, and even then with enough for its work.
        while 2 * (pools[donor] - 1) >= max(1, self._pools[donor] - 1):
            strain = donor_need / (pools[donor] - 1)
            still_short = need > pools[short]
            if strain > min(1 if room > 0 else 1 / AIM, max(float(still_short), need / (pools[short] + 1))):
                break
            pools[donor] -= 1
            pools[short] += 1
        pools[short] += max(0, min(room, self._largest_change(), ceil(need) - pools[short]))
        reason = f"the {short} pool has work for {need:.1f} workers, and had {self._pools[short]}"
        return None if pools == self._pools else ScalingPlan(pools, reason)

    def _shrink(self) -> ScalingPlan | None:
        """Remove the workers that a pool has not needed for SHRINK_AFTER_S."""
        pools = self._pools.copy()
        keep = {role: max(1.0, REMOVAL_BAND * max(needs[role] for _, needs in self._needs)) for role in pools}
        for _ in range(min(self._largest_change(), sum(pools.values()) - self._targets.min_workers)):
            role = max(pools, key=lambda role: pools[role] - keep[role])
            if pools[role] - 1 >= keep[role]:
                pools[role] -= 1
        return None if pools == self._pools else ScalingPlan(pools, f"workers have been spare for {SHRINK_AFTER_S:g} s")

    def _largest_change(self) -> int:
        return max(1, int(LARGEST_CHANGE * sum(self._pools.values())))


def workers_needed(recent: Recent, targets: ScalingTargets) -> dict[Role, float]:
    """Estimate how many workers each pool needs for the recent load."""
    return {"prefill": _prefill_need(recent, targets), "decode": _decode_need(recent, targets)}


def _prefill_need(recent: Recent, targets: ScalingTargets) -> float:
    pool, limit_s = recent.prefill, targets.ttft_s or inf
    late = (recent.first_token_p90_s or 0) > limit_s
    if not pool.workers:
        return 1.0 if late else 0.0
    need = pool.workers * (pool.busy / AIM + max(0.0, pool.backlog_s - AIM * limit_s) / CATCH_UP_S)
    # In a pool that is mostly idle, a late first token is a long prompt or a full decode pool: more would not help.
    return max(need, pool.workers + 0.5) if late and pool.busy > 0.5 else need


def _decode_need(recent: Recent, targets: ScalingTargets) -> float:
    pool, limit_s = recent.decode, _mean_gap_limit_s(recent, targets)
    aim_s = AIM * limit_s
    # A step takes its fixed cost / (1 - load), so this is the load at which steps take `aim_s`.
    most_load = max(SMALL_LOAD, 1 - (recent.fastest_step_s or 0) / aim_s)
    need = pool.workers * pool.load / most_load
    if pool.load > SATURATED:  # near 1 the load no longer tells how much is missing, but the gaps do
        need = max(need, pool.workers * min(2.0, (recent.token_gap_mean_s or 0) / aim_s))
    if pool.load > SMALL_LOAD and (recent.token_gap_mean_s or 0) > limit_s:
        need = max(need, pool.workers + 0.5)
    if find_bottleneck(recent).part in ("prefill", "store"):
        return need  # its batch slots are held for prompts that are stuck elsewhere
    return max(need, pool.workers * pool.full / AIM, pool.workers + 0.5 if recent.queued else 0)


def _mean_gap_limit_s(recent: Recent, targets: ScalingTargets) -> float:
    """Return the mean gap that meets both objectives for gaps, if the slowest gaps keep their ratio to the mean.

    The gaps of all running requests are taken together, so that a long answer counts before it ends.
    """
    mean_s, slow_s = recent.token_gap_mean_s, recent.token_gap_slow_s
    ratio = mean_s / slow_s if mean_s and slow_s else 1.0
    return min(targets.tpot_s or inf, ratio * (targets.itl_s or inf))
