"""A simulated cluster has the real router, schedulers and KV transfers. Only its models and its clock are not."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace

from benchmarks.goodput.costs import Costs
from clusterctl.bench.client import TimedReply
from clusterctl.bench.results import LatencySlos, OfferedLoad, Run
from clusterctl.bench.statistics import summarize
from clusterctl.bench.workloads import BenchRequest, schedule
from decode_node.job import DecodeJob
from kv_store import StoreSpec
from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import KV
from llm_engine.core.step import SampledTokens, StepPlan
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling, Token
from node_runtime.node import Node
from prefill_node.job import PrefillJob
from router.dispatch.dispatcher import Dispatcher
from router.frontend.router_client import RouterClient
from router.messages import FromFrontend, ToFrontend
from router.settings import DispatchSettings
from tests.simulation.virtual import VirtualLink, VirtualLoop, VirtualStore
from tests.support.fake_model import fake_config
from worker_link.messages import StreamedToken, ToRouter, ToWorker

KV_LAYOUT = KVLayout((KV(kv_heads=3, head_dim=64),) * 30, "bfloat16")  # SmolLM2-135M's
POOL_TOKENS, STORE_TOKENS = 65_536, 65_536  # for each worker
LINK_S = 1e-4
NETWORK_BYTE_S = 8 / 10e9  # KV crosses a network of 10 Gbit/s, to the store and again from it.


@dataclass(frozen=True)
class Layout:
    """A layout holds the options in which the simulated clusters differ."""

    settings: DispatchSettings
    prefill: int
    decode: int
    token_budget: int = 256


class TimedLoop(VirtualLoop):
    """A call on a thread takes as long as it says, by setting `spent_s`."""

    spent_s = 0.0

    def delay_s(self, usual_s: float) -> float:
        return LINK_S

    def run_in_executor(self, executor, function, *arguments):
        future, self.spent_s = self.create_future(), 0.0
        result = function(*arguments)
        end = self._busy_until[executor] = max(self.now, self._busy_until.get(executor, 0)) + self.spent_s
        self.call_at(end, lambda: future.done() or future.set_result(result))
        return future


class TimedWorker:
    """This class stands in for a worker's model runner and its KV copier."""

    model = SimpleNamespace(progress=0)

    def __init__(self, loop: TimedLoop, costs: Costs, store: VirtualStore) -> None:
        self._loop, self._costs, self._store = loop, costs, store
        self._lengths: dict[int, int] = {}

    def execute(self, plan: StepPlan) -> list[SampledTokens]:
        self._lengths |= {each.row: len(each.token_ids) for each in plan.admissions}
        self._loop.spent_s = self._costs.step_s((each.start, each.end) for each in plan.scheduled)
        return [SampledTokens([Token(1)] * (each.end >= self._lengths[each.row]), []) for each in plan.scheduled]

    def copy_chunks(self, tier: int, traffic: str, slots: dict) -> list[None]:
        self._loop.spent_s = sum(chunk.payload_bytes for chunk in slots) * (self._costs.copy_byte_s + NETWORK_BYTE_S)
        if traffic != "load":
            self._store.values |= {chunk.key: b"" for chunk in slots}
        return [None] * len(slots)


def simulate(
    layout: Layout, costs: Costs, requests: Sequence[BenchRequest], rate: float, objectives: LatencySlos
) -> Run:
    """Send the requests at this rate to a new cluster, and summarise them as `clusterctl bench` does."""
    loop = TimedLoop(random.Random(0))
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return summarize(
            OfferedLoad(rate), requests, runner.run(_serve(loop, layout, costs, requests, rate)), objectives
        )


async def _serve(
    loop: TimedLoop, layout: Layout, costs: Costs, requests: Sequence[BenchRequest], rate: float
) -> list[TimedReply]:
    sizes = {"num_blocks": POOL_TOKENS // KV_LAYOUT.block_size, "token_budget": layout.token_budget}
    config = replace(fake_config(max_num_seqs=256, **sizes), layout=KV_LAYOUT, max_model_len=8192, vocab_size=256)
    roles = ["prefill"] * layout.prefill + ["decode"] * layout.decode
    store = VirtualStore(StoreSpec("simulated://", len(roles) * STORE_TOKENS * KV_LAYOUT.token_bytes, owned=True))
    dispatcher = Dispatcher(config, layout.settings, [store.spec], "", print, lambda _: store)
    await dispatcher.start()
    nodes, tasks = [], []
    for index, role in enumerate(roles):
        worker, (at_router, at_worker) = TimedWorker(loop, costs, store), VirtualLink.pair(ToRouter, ToWorker)
        nodes.append(node := Node(config, worker, worker, CoreShare(1, host_cores=1), (PrefillJob, DecodeJob)))
        tasks += [asyncio.create_task(node.run()), asyncio.create_task(node.serve(at_worker))]
        dispatcher.registry.add(f"{role}-{index}", role, at_router, (), (f"host-{index}", index))

    async def dial_router() -> VirtualLink:
        at_frontend, at_router = VirtualLink.pair(ToFrontend, FromFrontend)
        tasks.append(asyncio.create_task(dispatcher.serve_frontend(at_router)))
        return at_frontend

    async def dial_worker(host: str, index: int, frontend_id: str) -> VirtualLink:
        at_frontend, at_worker = VirtualLink.pair(StreamedToken, None)
        tasks.append(asyncio.create_task(nodes[index].frontends.serve(frontend_id, at_worker)))
        return at_frontend

    frontend = RouterClient("front-0", layout.settings, dispatcher.board, dial_router, dial_worker)
    await frontend.start()

    async def send(index: int, request: BenchRequest, due_s: float) -> TimedReply:
        await asyncio.sleep(due_s)
        reply = TimedReply(loop.time(), request.prompt_tokens)
        try:
            sent = EngineRequest(str(index), list(request.symbols("")), Sampling(request.output_tokens))
            with frontend.submit(sent) as generation:
                reply.token_times_s = [loop.time() async for _ in generation]
            reply.output_tokens, reply.cached_tokens = len(reply.token_times_s), generation.routes[0].cached_tokens
        except RequestError as error:
            reply.error = error.code
        reply.ended_s = loop.time()
        return reply

    replies = await asyncio.gather(*map(send, range(len(requests)), requests, schedule(requests, rate)))
    await frontend.close()
    await dispatcher.close()
    return replies
