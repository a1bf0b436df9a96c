"""A simulated cluster has the real router, schedulers and KV transfers. Only its models and its clock are not."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import TypeVar

from benchmarks.goodput.clock import SimulatedLink, SimulatedLoop
from benchmarks.goodput.costs import Costs, SharedCosts
from benchmarks.goodput.hosts import OwnHosts, SharedHost
from clusterctl.bench.client import TimedReply
from clusterctl.bench.results import LatencySlos, OfferedLoad, Run
from clusterctl.bench.statistics import summarize
from clusterctl.bench.workloads import BenchRequest, schedule
from decode_node.job import DecodeJob
from kv_store import StoreSpec
from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import KV
from llm_engine.core.step import SampledTokens, StepPlan
from llm_engine.spec.costs import StepShape
from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling, Token
from node_runtime.node import Node
from prefill_node.job import PrefillJob
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.router import Router
from router.frontend.router_client import RouterClient
from router.messages import FromFrontend, ToFrontend
from router.settings import CacheSettings, DispatchSettings, TenantSettings
from tests.simulation.virtual import VirtualStore
from tests.support.fake_model import fake_config
from tests.support.one_model import NoSupervisor, one_model
from worker_link.messages import ToRouter, ToWorker

T = TypeVar("T")

KV_LAYOUT = KVLayout((KV(kv_heads=3, head_dim=64),) * 30, "bfloat16")  # SmolLM2-135M's
MAX_NUM_SEQS, DEFAULT_TOKEN_BUDGET = 256, 256
IDLE_HEARTBEAT_S = 2.0
TOKEN = Token(1)


@dataclass(frozen=True)
class Layout:
    """The options in which the simulated clusters differ."""

    settings: DispatchSettings
    prefill: int
    decode: int
    token_budget: int = DEFAULT_TOKEN_BUDGET
    pool_tokens: int = 65_536  # of each worker
    store_cache: bool = True
    tenants: dict[str, TenantSettings] = field(default_factory=dict)

    @property
    def store_tokens(self) -> int:
        return (self.prefill + self.decode) * self.pool_tokens


@dataclass
class RoutedReply(TimedReply):
    """A reply, and why its request ran where it did."""

    reason: str = ""


class TimedWorker:
    """A stand-in for a worker's model runner and its KV copier."""

    model = SimpleNamespace(progress=0)

    def __init__(self, index: int, hosts: OwnHosts | SharedHost, store: VirtualStore) -> None:
        self._index, self._hosts, self._store = index, hosts, store
        self._lengths: dict[int, int] = {}  # by row

    def execute(self, plan: StepPlan) -> list[SampledTokens]:
        for each in plan.admissions:
            self._lengths[each.row] = len(each.token_ids)
        self._hosts.step(self._index, StepShape.of([(each.start, each.end) for each in plan.scheduled]))
        return [SampledTokens([TOKEN] if each.end >= self._lengths[each.row] else [], []) for each in plan.scheduled]

    def copy_chunks(self, tier: int, traffic: str, slots: dict) -> list[None]:
        self._hosts.copy(sum(chunk.payload_bytes for chunk in slots))
        if traffic != "load":
            self._store.values |= {chunk.key: b"" for chunk in slots}
        return [None] * len(slots)


@dataclass(frozen=True)
class SimulatedCluster:
    """A running cluster, as a scenario sees it."""

    frontend: RouterClient
    dispatcher: Dispatcher
    hosts: OwnHosts | SharedHost

    async def send(self, name: object, request: BenchRequest, tenant: str = "") -> RoutedReply:
        """Send a request, and note when its tokens come. A failure is the reply's `error`."""
        clock = asyncio.get_running_loop().time
        reply = RoutedReply(clock(), request.prompt_tokens)
        sent = EngineRequest(str(name), list(request.symbols(tenant)), Sampling(request.output_tokens), tenant=tenant)
        if request_s := self.hosts.request_s:
            self.hosts.interrupt(request_s)
            await asyncio.sleep(request_s)
        try:
            with self.frontend.submit(sent) as generation:
                reply.token_times_s = [clock() async for _ in generation]
            reply.output_tokens = len(reply.token_times_s)
            reply.cached_tokens, reply.reason = generation.routes[0].cached_tokens, generation.routes[0].reason
        except RequestError as error:
            reply.error = error.code
        reply.ended_s = clock()
        return reply


def simulate(
    layout: Layout, costs: Costs | SharedCosts, requests: Sequence[BenchRequest], rate: float, objectives: LatencySlos
) -> Run:
    """Send the requests at this rate to a new cluster, and summarise them as `clusterctl bench` does."""

    async def scenario(cluster: SimulatedCluster) -> list[RoutedReply]:
        async def send(index: int, due_s: float) -> RoutedReply:
            await asyncio.sleep(due_s)
            return await cluster.send(index, requests[index])

        return await asyncio.gather(*map(send, range(len(requests)), schedule(requests, rate)))

    return summarize(OfferedLoad(rate), requests, run_simulated(layout, costs, scenario), objectives)


def run_simulated(
    layout: Layout, costs: Costs | SharedCosts, scenario: Callable[[SimulatedCluster], Awaitable[T]]
) -> T:
    """Start a cluster, and return what the scenario makes of it. A worker's crash is raised.

    With `Costs` each worker has a host to itself, and with `SharedCosts` all share two cores.
    """
    loop = SimulatedLoop()
    return loop.run(_serve(loop, layout, costs, scenario))


async def _serve(
    loop: SimulatedLoop,
    layout: Layout,
    costs: Costs | SharedCosts,
    scenario: Callable[[SimulatedCluster], Awaitable[T]],
) -> T:
    config = fake_config(
        num_blocks=layout.pool_tokens // KV_LAYOUT.block_size,
        token_budget=layout.token_budget,
        max_num_seqs=min(MAX_NUM_SEQS, layout.token_budget),
    )
    config = replace(config, layout=KV_LAYOUT, max_model_len=8192, vocab_size=256, weight_bytes=269_000_000)
    roles = ["prefill"] * layout.prefill + ["decode"] * layout.decode
    store = VirtualStore(StoreSpec("simulated://", layout.store_tokens * KV_LAYOUT.token_bytes, owned=True))
    catalog = one_model(config, layout.settings, layout.tenants)
    router = Router(catalog, [store.spec], CacheSettings(layout.store_cache), NoSupervisor(), lambda _: store)
    dispatcher = router.dispatchers[""]
    hosts = (SharedHost if isinstance(costs, SharedCosts) else OwnHosts)(loop, costs, len(roles))
    nodes, tasks = [], []
    for index, cores in enumerate(hosts.cores):
        worker = TimedWorker(index, hosts, store)
        nodes.append(Node(config, worker, worker, cores, (PrefillJob, DecodeJob)))

    async def dial_router() -> SimulatedLink:
        at_frontend, at_router = SimulatedLink.pair(loop, ToFrontend, FromFrontend)
        tasks.append(group.create_task(router.serve_frontend(at_router)))
        return at_frontend

    async def dial_worker(host: str, index: int, frontend_id: str) -> SimulatedLink:
        at_frontend, at_worker = SimulatedLink.pair(loop)  # Nobody changes a token, so it needs no copy.
        tasks.append(group.create_task(nodes[index].frontends.serve(frontend_id, at_worker)))
        return at_frontend

    async with asyncio.TaskGroup() as group:
        await asyncio.gather(*(node.calibrate() for node in nodes))
        await router.start()
        for index, (role, node) in enumerate(zip(roles, nodes, strict=True)):
            node.idle_heartbeat_s = IDLE_HEARTBEAT_S
            at_router, at_worker = SimulatedLink.pair(loop, ToRouter, ToWorker)
            tasks += [group.create_task(node.run()), group.create_task(node.serve(at_worker))]
            dispatcher.attach(f"{role}-{index}", role, at_router, (hosts.names[index], index))
        frontend = RouterClient("front-0", catalog, router.board, dial_router, dial_worker)
        await frontend.start()
        result = await scenario(SimulatedCluster(frontend, dispatcher, hosts))
        await asyncio.sleep(0.01)  # The router hears of the requests that the scenario has cancelled.
        await frontend.close()
        await router.close()
        for task in tasks:
            task.cancel()
    return result
