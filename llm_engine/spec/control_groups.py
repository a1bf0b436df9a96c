"""Read the limits that Linux control groups, of version 1 or 2, put on this process."""

import math
from pathlib import Path
from typing import NamedTuple

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class MemoryLimit(NamedTuple):
    total_bytes: int
    free_bytes: int


def quota_cores(root: Path = ROOT, membership: Path = MEMBERSHIP) -> int | None:
    """Return how many threads the tightest CPU quota keeps running, at least one, or None if there is no quota.

    A thread for a fraction of a core would use the quota up early in each period, and then all of them would stop.
    """
    limits = [
        _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        for group in _groups("cpu", root, membership)
    ]
    quotas = [int(limit[0]) / int(limit[1]) for limit in limits if len(limit) == 2 and limit[0].isdigit()]
    return max(1, math.floor(min(quotas))) if quotas else None


def memory_limits(root: Path = ROOT, membership: Path = MEMBERSHIP) -> list[MemoryLimit]:
    """List each memory limit with what is left under it. Cached files give way, so they count as free."""
    limits = []
    for group in _groups("memory", root, membership):
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        if usage := _words(group / "memory.current"):
            prefix, sizes = "", _words(group / "memory.max") + _words(group / "memory.high")
        else:
            # In version 1, the statistics also give the limit of any parent that a container cannot see.
            usage, prefix = _words(group / "memory.usage_in_bytes"), "total_"
            sizes = [*_words(group / "memory.limit_in_bytes"), stat.get("hierarchical_memory_limit", "")]
        if usage and (total := min((int(size) for size in sizes if size.isdigit()), default=None)) is not None:
            cached = sum(int(stat.get(prefix + kind, 0)) for kind in ("active_file", "inactive_file"))
            limits.append(MemoryLimit(total, max(0, total - int(usage[0]) + cached)))
    return limits


def _groups(controller: str, root: Path, membership: Path) -> list[Path]:
    """List the folders of this process's group and of its parents, under both versions.

    A container may have only its own group mounted, as the root, so some of these need not exist.
    """
    groups = []
    for line in membership.read_text().splitlines() if membership.is_file() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            mounts = dict.fromkeys((controllers, controller)) if controllers else [""]  # as in `cpu,cpuacct`, or `cpu`
            groups += [root / mount / group for mount in mounts for group in (own, *own.parents)]
    return groups


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []
