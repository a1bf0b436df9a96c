"""Join what the supervisor knows of the processes with what the router knows of their work."""

from typing import Any

NO_WORK = {"running": 0, "waiting": 0, "blocks_held": 0, "blocks_total": 0}


def merge_status(processes: dict[str, Any], work: dict[str, Any]) -> dict[str, Any]:
    """Return what `clusterctl status --json` prints."""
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
