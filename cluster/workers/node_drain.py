"""Empty a Ray node of the workers of every model."""

import asyncio
from collections.abc import Callable, Iterable

from cluster.hosts.registry import Hosts
from cluster.runtime.node_tasks import live_nodes
from cluster.workers.pools import WorkerPools
from worker_link.rpc import CallError

POLL_S = 0.2


async def drain_node(node: str, hosts: Hosts, all_pools: Callable[[], Iterable[WorkerPools]]) -> list[str]:
    """Empty the node with this address or id, for good. Return the workers that it had, once they serve again."""
    nodes = await asyncio.to_thread(live_nodes)
    chosen = {node_id for node_id, each in nodes.items() if node in (node_id, each["NodeManagerAddress"])}
    if not chosen:
        addresses = sorted({each["NodeManagerAddress"] for each in nodes.values()})
        raise CallError(f"Ray has no live node {node!r}; choose from {', '.join(addresses)}")
    if not hosts.usable(nodes.keys() - chosen):
        raise CallError(f"{node} is the only node that workers can run on; add one, or use `clusterctl down`")
    drained: set[str] = set()
    failures: list[str] = []
    with hosts.draining(chosen):
        while occupying := [pools for pools in all_pools() if pools.on_nodes(chosen)]:
            for pools in occupying:
                drained.update(worker.name for worker in pools.on_nodes(chosen))
                failures += await pools.leave_nodes(chosen)
            await asyncio.sleep(POLL_S)
    if failures:
        raise CallError(f"{node} is empty, but {'; '.join(failures)}")
    return sorted(drained)
