"""The document that the console asks for while it is in view. Its layout is the console's own affair."""

import asyncio
import time
from typing import Any

from router.catalog import Catalog
from router.frontend.access import Caller
from router.frontend.overview import Overview
from router.stats.requests import NUM_SLOWEST, RequestQuery

SHOWN_REQUESTS = RequestQuery(tenant=None, max_active=64, max_recent=64, max_slowest=NUM_SLOWEST)
WORKER_FIELDS = (
    *("id", "model", "role", "works_as", "state", "restarts", "last_error"),
    *("running", "waiting", "blocks_held", "blocks_total"),
)


async def console_state(overview: Overview, catalog: Catalog, caller: Caller) -> dict[str, Any]:
    """Return what the caller may see. With API keys, all but a key's own needs the admin key."""
    status, requests = await asyncio.gather(overview.status(caller), overview.requests(caller, SHOWN_REQUESTS))
    sees_all = caller.is_admin or not caller.tenant
    described = {model["name"]: model for model in status["models"]}
    usable = catalog.usable(caller.tenant)
    models = []
    for deployment in catalog.current:
        names = [name for name, each in usable.items() if each is deployment]
        if (model := described.get(deployment.name)) and (names or sees_all):
            objectives = {kind: model["objectives"][kind] for kind in ("ttft_s", "tpot_s", "itl_s")}
            shown = {"names": names, "max_images": deployment.config.max_images, "objectives": objectives}
            shown |= {key: model[key] for key in ("name", "state", "task")}
            if sees_all:
                shown |= {key: model[key] for key in ("queued", "recent", "bottleneck")}
                shown |= {key: model["objectives"][key] for key in ("met", "missed")}
                shown["max_num_seqs"] = deployment.config.max_num_seqs
            models.append(shown)
    return {
        "now": time.time(),
        "caller": {"name": caller.name, "is_admin": caller.is_admin, "has_key": bool(caller.tenant)},
        "models": models,
        "tenants": status["tenants"],
        "requests": requests,
        "cluster": _cluster(status) if sees_all else None,
    }


def _cluster(status: dict[str, Any]) -> dict[str, Any]:
    workers = [{key: worker[key] for key in WORKER_FIELDS} for worker in status["workers"]]
    return {"workers": workers} | {key: status[key] for key in ("degraded", "stores", "counters")}
