"""The real frontends, dispatcher, nodes, scheduler and sampler on a fake model. A seed chooses the rest."""

import asyncio
import random
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from decode_node.job import DecodeJob
from kv_store import StoreSpec
from kv_store.buffer import KVBuffer
from llm_engine.core.overlap import OverlappingRunner
from llm_engine.core.runner import ModelRunner
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.errors import RequestError
from llm_engine.spec.objectives import Objectives
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from node_runtime.kv_transfer.copier import KVCopier
from node_runtime.node import Node
from prefill_node.job import PrefillJob
from router.dispatch.router import Router
from router.frontend.generation import AnswerSoFar
from router.frontend.router_client import RouterClient
from router.messages import FromFrontend, ToFrontend
from router.settings import CacheSettings, DispatchSettings, TenantSettings
from router.stats.requests import RequestQuery
from router.stats.totals import TotalsBoard
from tests.simulation.virtual import VirtualLink, VirtualLoop, VirtualMasks, VirtualProcess, VirtualStore
from tests.support.drafts import fake_draft_model, with_draft_model
from tests.support.fake_model import VOCAB_SIZE, FakeModel, expected, fake_config
from tests.support.fake_overlap import OverlappingFakeModel
from tests.support.one_model import one_model
from worker_link.messages import StreamedToken, ToRouter, ToWorker

WINDOWS = [(None,), (None,), (None, 8), (20, 20, None), (70,), (None, 5, 100)]
SNAPSHOT_TOKENS = [0, 64, 0, 0, 128, 0, 0]  # by seed: two worlds in seven have recurrent state
OBJECTIVES = [  # A step takes about 7 ms.
    Objectives(),
    Objectives(),
    Objectives(ttft_s=0.1, itl_s=0.02),
    Objectives(ttft_s=0.05),
    Objectives(tpot_s=0.015),
    Objectives(ttft_s=30.0, tpot_s=1.0, itl_s=2.0),
    Objectives(ttft_s=1e-9, tpot_s=1e-9),
    Objectives(ttft_s=1e9, itl_s=1e9),
]


class Crash(Exception):
    pass


class WatchedRunner(ModelRunner):
    """This runner shows each step to the scenario, which may crash it."""

    model_class = FakeModel

    def __init__(self, config, on_step):
        super().__init__(config, self.model_class(config))
        self._on_step = on_step

    def execute(self, plan):
        results = super().execute(plan)
        self._on_step([self._rows[each.row].token_ids[: each.end] for each in plan.scheduled])
        return results


class WatchedOverlappingRunner(WatchedRunner, OverlappingRunner):
    model_class = OverlappingFakeModel


def check_stages(record):
    """An ended request's stages leave no gap in its time, and only a request that waits is without a worker."""
    reached_s = 0.0
    assert record.stages[0].kind == "queue", record
    for stage in record.stages:
        assert stage.start_s <= min(reached_s, stage.end_s) and stage.end_s <= record.age_s, record
        assert stage.worker or stage.kind in ("queue", "migration", "preemption"), record
        reached_s = max(reached_s, stage.end_s)
    assert record.state in ("finished", "failed", "cancelled") and (record.state == "finished") == (not record.error)


class World:
    """A world is one simulated cluster. `run` plays a scenario in it, and then checks that nothing stays held."""

    def __init__(self, seed, faults=True, roomy=False):
        self.random = chance = random.Random(seed)
        block_size = chance.choice([16, 16, 16, 256])
        windows = chance.choice(WINDOWS)
        snapshot_tokens = SNAPSHOT_TOKENS[seed % len(SNAPSHOT_TOKENS)]
        blocks = len(windows) * (1024 if roomy else chance.choice([16, 24, 48, 200]) * 16 // block_size + 1)
        self.config = fake_config(
            windows,
            num_blocks=blocks + (6 if snapshot_tokens else 0),  # room for a recurrent state and its copy
            token_budget=chance.choice([7, 32, 100]),
            max_num_seqs=chance.choice([2, 4, 16]),
            block_size=block_size,
            prefix_cache=chance.random() < 0.85,
            snapshot_tokens=snapshot_tokens,
        )
        if speculation := seed % 3:  # One world in three has none, and one has a draft model too.
            self.config = replace(self.config, speculate=True)
            self.config = with_draft_model(self.config, seed) if speculation == 2 else self.config
        # Three in four of the worlds that have neither drafts nor recurrent state launch steps ahead, as on a GPU.
        self.overlaps, self.models = not (speculation or snapshot_tokens or seed % 4 == 1), []
        self.settings = DispatchSettings(
            disaggregate=chance.choice(["always", "always", "auto", "auto", "never"]),
            routing=chance.choice(["cache-aware", "least-loaded", "round-robin"]),
            worker_timeout_s=2,
            request_timeout_s=600,
            queue_timeout_s=500,
        )
        self.store_cache, self.limits = chance.random() < 0.8, {}  # The limits are the settings of the tenants.
        self.settings = replace(self.settings, kv_shards=chance.choice([1, 1, 2]))
        sizes = [10**8] if roomy else [10**4, 5 * 10**4, 10**6]
        specs = [
            StoreSpec(f"fake://{i}", chance.choice(sizes), owned=chance.random() < 0.6)
            for i in range(chance.choice([1, 1, 2]))
        ]
        self.stores = {spec: VirtualStore(spec) for spec in specs}
        self.names = [f"{role}-{i}" for role in ("prefill", "decode") for i in range(chance.choice([1, 1, 2]))]
        # With two tiers, the first may be one that only some hosts have.
        self.unreachable = {name: [0] * (len(specs) > 1 and chance.random() < 0.3) for name in self.names}
        self.fault_rate = chance.choice([0.0005, 0.002, 0.006]) if faults else 0
        self.workers, self.clients, self.background, self.problems = {}, [], [], []
        self.frontend_count = chance.choice([1, 2, 3]) if faults else 1
        self.board, self.frontends, self.router = TotalsBoard(), {}, None  # `router` is None while it is replaced
        self.endings, self.lost = Counter(), []
        self.stop_points = [None, None, None, 1, 5]  # after how many tokens a client may stop a sample
        self._ports = count()
        self.task_failures = 0  # how many the scenario provokes
        self.on_step = lambda batch: None  # it sees the tokens of each sequence of a step, and may raise Crash
        self.documents = [chance.choices(range(VOCAB_SIZE), k=400) for _ in range(2)]
        self.tenants, self.fairness_ids, self.priorities, self.own_objectives = [""], [""], [0], [Objectives()]
        self.retried_codes, self.retries = (), Counter()  # the refusals after which a client tries again
        if faults:
            self._choose_contention()

    def _choose_contention(self):
        """Choose who competes for the cluster, under which limits and objectives, and how slow the stores are."""
        chance = self.random
        self.tenants = chance.choice([[""], ["a", "b"], ["a", "b", "c"]])
        self.fairness_ids = chance.choice([[""], ["", "x", "y"]])
        self.priorities = chance.choice([[0], [-1, 0, 1]])
        self.own_objectives = chance.choice([[Objectives()], OBJECTIVES])
        self.retried_codes = "overloaded", "rate_limited"
        self.limits = {
            name: TenantSettings(
                weight=chance.choice([0.2, 1.0, 1.0, 3.0]),
                max_concurrency=chance.choice([None, None, None, 1, 3]),
                tokens_per_minute=chance.choice([None, None, None, 700]),
            )
            for name in self.tenants
            if name
        }
        objectives, max_queued = chance.choice(OBJECTIVES), chance.choice([256, 256, 2])
        self.settings = replace(self.settings, objectives=objectives, max_queued=max_queued)
        for store in self.stores.values():
            store.item_s = chance.choice([0, 0, 0.01, 0.2])

    def configure(self, **settings):
        """Take fields of DispatchSettings, `store_cache` and `tenants`."""
        self.store_cache, self.limits = settings.pop("store_cache", self.store_cache), settings.pop("tenants", {})
        self.settings = replace(self.settings, **settings)

    @property
    def dispatcher(self):
        return next(iter(self.routing.dispatchers.values()))

    def catalog(self):
        return one_model(self.config, self.settings, self.limits)

    def run(self, scenario):
        loop = VirtualLoop(self.random)
        loop.set_exception_handler(lambda _, context: self.problems.append(context.get("exception", context)))
        with (
            patch("kv_store.buffer.time", SimpleNamespace(monotonic=loop.time)),
            patch("node_runtime.step_loop.GrammarMasks", VirtualMasks),
            asyncio.Runner(loop_factory=lambda: loop) as runner,
        ):
            runner.run(self._run(scenario))
        return self

    async def _run(self, scenario):
        self.loop = asyncio.get_running_loop()
        await self._start()
        await scenario(self)
        await self.check_at_rest()
        for frontend in self.frontends.values():
            await frontend.client.close()
        await self.routing.close()

    async def _start(self):
        for name in self.names:
            self._start_worker(name)
        await self._start_router()
        for index in range(self.frontend_count):
            await self._start_frontend(index).start()

    async def traffic(self):
        """Send a dozen mixed requests, under faults that stop after a while so that everything can end."""
        faults_left = 8

        def on_turn():
            nonlocal faults_left
            if faults_left and self.random.random() < self.fault_rate:
                faults_left -= 1
                self.loop.call_soon(self.random.choice(self._faults()))

        self.loop.on_turn = on_turn
        for number in range(12):
            self.clients.append(asyncio.create_task(self.client(self._request(number))))
            await asyncio.sleep(self._pause_s())
        await asyncio.wait(self.clients)
        faults_left = 0
        for client in self.clients:
            if client.cancelled():
                self.endings["cancelled"] += 1
            else:
                self.endings[client.result()] += 1

    async def client(self, request):
        """Submit a request, check every token, and return how the request ended."""
        samples = range(request.n)
        stop_at = [self.random.choice(self.stop_points) for _ in samples]
        got, ended = [[] for _ in samples], set()
        resumed, began_on = False, None  # the config of the weights that gave the first output
        while len(ended) < request.n:
            frontend = self.frontends[self.random.randrange(self.frontend_count)]
            lengths_before = list(map(len, got))
            so_far = AnswerSoFar(got, list(ended)) if resumed else None
            try:
                with (
                    self._bound(frontend, request, began_on) as (bound, config),
                    frontend.client.submit(
                        bound, so_far, {each.digest: each.digest for each in bound.images}
                    ) as generation,
                ):
                    while len(ended) < request.n:
                        sample, token, finish_reason = await anext(generation)
                        if not began_on:
                            began_on = config
                            prompt, sampling = bound.prompt_token_ids, bound.sampling
                            wanted = [expected(config, prompt, sampling, at, bound.images) for at in samples]
                        assert sample not in ended, "a sample went on after its end"
                        if request.sampling.prompt_logprobs is not None and not any(got):
                            assert [token.id for token in generation.prompt_logprobs] == request.prompt_token_ids[1:]
                        got[sample] += [token.id] if token else []
                        assert got[sample] == wanted[sample][: len(got[sample])], f"{request.id} has a wrong token"
                        assert (finish_reason is not None) == (got[sample] == wanted[sample])
                        if len(got[sample]) == stop_at[sample]:
                            await generation.stop(sample)
                        if finish_reason or len(got[sample]) == stop_at[sample]:
                            ended.add(sample)
                        if not frontend.process.alive:
                            break  # What it has not yet written is lost with it.
            except RequestError as error:
                if error.code in self.retried_codes:
                    assert list(map(len, got)) == lengths_before, "a request was refused after it had made tokens"
                    self.retries[error.code] += 1
                    await asyncio.sleep(max(0.3, error.retry_after_s or 0))
                    continue
                assert not (began_on and error.code == "model_not_found"), f"{request.id} has lost its weights"
                if frontend.process.alive:
                    return "own deadline" if request.timeout_s and error.code == "deadline_exceeded" else error.code
            resumed = True  # as `Client` does when its frontend has died
        return "answered"

    async def check_at_rest(self):
        await asyncio.sleep(15)
        await self.routing.idle()
        dispatchers, whole = self.routing.dispatchers.values(), self.routing.status()
        loads = [load for dispatcher in dispatchers for load in dispatcher.registry.workers.values()]
        assert not self.problems, self.problems
        assert not (self.overlaps and any(model.clashes for model in self.models))
        assert whole.counters.task_failures == self.task_failures
        assert sorted(load.id for load in loads) == sorted(self.names)
        assert not any(frontend.client._requests for frontend in self.frontends.values())
        for frontend in self.frontends.values():
            for record in frontend.client._history.list([], RequestQuery(None, 0, 1000, 0)).recent:
                check_stages(record)
        for worker in self.workers.values():
            scheduler = worker.node.scheduler
            assert (scheduler.allocator.pool.held, scheduler.running, scheduler.waiting) == (0, [], [])
        for load in loads:
            assert (load.requests, load.rows, load.queued_tokens) == (0, 0, 0)
            pool = self.workers[load.id].node.scheduler.allocator.pool
            assert (load.free_slots, load.free_blocks) == (self.config.max_num_seqs, pool.limit)
        for dispatcher in dispatchers:
            tenants = dispatcher.context.tenants
            assert not (tenants.active or tenants.waiting or dispatcher.status().queued)
            for tenant in tenants._known.values():
                assert not (tenant.open_tokens or tenant.ids.active or tenant.ids.waiting or tenant.limits._open_calls)
                assert not (tenant.holdings or tenant.blocks or tenant.coming_tokens)
        for status, store in zip(whole.stores, self.stores.values(), strict=True):
            assert (status.state, status.leased_bytes) == ("ready", 0)
            if not self.fault_rate:
                assert sum(map(len, store.values.values())) == status.cached_bytes <= status.capacity_bytes

    def _pause_s(self):
        return self.random.choice([0, 0, 0.01, 0.3])

    def _bound(self, frontend, request, began_on):
        """Return a scope that gives the request as its frontend would submit it, and its deployment's config."""
        return nullcontext((request, self.config))

    def _owner(self, name):
        """Return the id and the config of a worker's deployment."""
        return "", self.config

    def _dispatcher_of(self, name):
        return self.routing.dispatchers[self._owner(name)[0]]

    def _request(self, number):
        chance, limit = self.random, self.config.max_model_len
        length = min(chance.choice([1, 15, 16, 17, 64, 65, 128, chance.randint(1, 300)]), limit - 1)
        shared = chance.choice([0, length, chance.randint(0, length)])
        prompt = chance.choice(self.documents)[:shared] + chance.choices(range(VOCAB_SIZE), k=length - shared)
        sampling = Sampling(
            max_tokens=min(chance.choice([0, 1, 2, 10, 40, 90]), limit - length),
            seed=number,
            temperature=chance.choice([0.0, 1.0]),
            frequency_penalty=chance.choice([0.0, 0.0, 0.3]),
            stop_token_ids=chance.choice([(), (), (3,)]),
            grammar="fake" if number % 3 == 1 else None,
            prompt_logprobs=0 if chance.random() < 0.1 else None,
        )
        timeout_s = chance.random() if chance.random() < 0.05 else None
        priority = chance.choice(self.priorities)
        request = EngineRequest(
            f"request-{number}", prompt, sampling, chance.choice([1, 1, 1, 3]), "", priority, timeout_s
        )
        request = replace(request, tenant=chance.choice(self.tenants), fairness_id=chance.choice(self.fairness_ids))
        request = replace(request, objectives=chance.choice(self.own_objectives))
        if not (self.config.speculate and number % 2):
            return request
        # It predicts its first sample, with a wrong token now and then.
        output = expected(self.config, prompt, sampling)
        return replace(request, prediction_token_ids=tuple(t ^ (i % 29 == number) for i, t in enumerate(output)))

    def _images(self, name, buffers):
        """Return the `WorkerImages` of a worker whose model takes images."""

    def _start_worker(self, name):
        if name not in self.names:
            return  # Its deployment has gone to sleep since it was lost.
        config = self._owner(name)[1]
        if old := self.workers.get(name):
            old.running.cancel()
        buffers = [KVBuffer(store, 60) for store in self.stores.values()]
        runner_class = WatchedOverlappingRunner if self.overlaps else WatchedRunner
        runner = runner_class(config, lambda batch: self.on_step(batch))
        self.models.append(runner.model)
        copier, jobs = KVCopier(buffers, runner.model.kv), (PrefillJob, DecodeJob)
        node = Node(config, runner, copier, CoreShare(1), jobs, fake_draft_model(config), self._images(name, buffers))
        worker = self.workers[name] = SimpleNamespace(node=node, process=VirtualProcess(), tasks=[], token_links=[])
        worker.address, worker.resizing = (name, next(self._ports)), asyncio.Lock()
        worker.config, worker.kv = config, runner.model.kv

        def end(_):
            worker.process.kill()
            for task in worker.tasks:
                task.cancel()

        worker.running = self._spawn(node.run())
        worker.running.add_done_callback(end)
        if self.router:
            self._attach(name)

    def _attach(self, name):
        worker, (ours, theirs) = self.workers[name], VirtualLink.pair(ToRouter, ToWorker)
        worker.process.own(theirs)
        if worker.process.alive:
            worker.tasks.append(self._spawn(worker.node.serve(theirs)))
        role = name.split("-")[0]
        self._dispatcher_of(name).attach(name, role, self.router.own(ours), worker.address, self.unreachable[name])

    async def _start_router(self):
        process = VirtualProcess()
        parts = (
            CacheSettings(self.store_cache and self.config.prefix_cache),
            SimpleNamespace(replace_worker=partial(self._on_lost, process), wake=getattr(self, "wake", None)),
            lambda spec: process.share(self.stores[spec]),
            process.share(self.board),
        )
        routing = Router(self.catalog(), list(self.stores), *parts)
        await routing.start()
        routing.set_catalog(self.catalog())  # The real supervisor sends it once the start is over.
        self.routing, self.router = routing, process
        for name in self.names:
            self._attach(name)

    def kill_router(self):
        async def replace(dead):
            await dead.close()
            await asyncio.sleep(self.random.choice([0.01, 0.5]))
            await self._start_router()

        if self.router:
            self.router.kill()
            self.router = None
            self._spawn(replace(self.routing))

    def _start_frontend(self, index):
        process = VirtualProcess()

        async def dial_router():
            if not self.router:
                raise ConnectionRefusedError
            ours, theirs = VirtualLink.pair(ToFrontend, FromFrontend)
            self._spawn(self.routing.serve_frontend(self.router.own(theirs)))
            return process.own(ours)

        async def dial_worker(name, port, frontend):
            await asyncio.sleep(self.loop.delay_s(0.002))
            if not (worker := self.workers.get(name)) or worker.address != (name, port) or not worker.process.alive:
                raise ConnectionRefusedError
            ours, theirs = VirtualLink.pair(StreamedToken, None)
            worker.token_links.append(theirs)
            worker.tasks.append(self._spawn(worker.node.frontends.serve(frontend, worker.process.own(theirs))))
            return process.own(ours)

        client = RouterClient(f"front-{index}", self.catalog(), process.share(self.board), dial_router, dial_worker)
        self.frontends[index] = SimpleNamespace(client=client, process=process, open_calls=Counter())
        return client

    def kill_frontend(self, index):
        self.frontends[index].process.kill()
        self._spawn(self.frontends[index].client.close())
        self._spawn(self._start_frontend(index).start())

    def _spawn(self, work):
        """Run a task that may crash only as the scenario says."""

        def check(task):
            if not task.cancelled() and (error := task.exception()):
                crashed = isinstance(error, ExceptionGroup) and not error.split((Crash, MemoryError))[1]
                self.problems += [] if crashed else [error]

        self.background.append(task := asyncio.create_task(work))
        task.add_done_callback(check)
        return task

    def _on_lost(self, router, name, cause):
        if not router.alive:
            return
        self.lost.append((name, cause))
        if "could not be handled" in cause:
            self.problems.append(cause)
        self.loop.call_later(self.random.choice([0.01, 1]), self._start_worker, name)

    def _faults(self):
        chance = self.random
        if not self.names:  # Every model sleeps.
            return [self.kill_router]
        name, store = chance.choice(self.names), chance.choice(list(self.stores.values()))
        worker = self.workers[name]

        def for_a_while(switch):
            switch(True)
            self.loop.call_later(chance.choice([0.02, 0.5, 4]), switch, False)

        def damage():
            for key in chance.sample(list(store.values), len(store.values) // 3):
                store.values[key][-1] ^= 1

        def lose():
            for key in chance.sample(list(store.values), chance.randint(0, len(store.values))):
                del store.values[key]

        return [
            worker.running.cancel,
            lambda: for_a_while(worker.process.freeze),
            self.kill_router,
            lambda: self.kill_frontend(chance.randrange(self.frontend_count)),
            lambda: worker.token_links and chance.choice(worker.token_links).break_off(),
            lambda: self.background.append(asyncio.create_task(self.drain(name))),
            lambda: for_a_while(lambda down: setattr(store, "down", down)),
            lambda: for_a_while(lambda full: setattr(store, "full", full)),
            lambda: (
                self._attached(name)
                and self._dispatcher_of(name).reassign(name, name, chance.choice(["prefill", "decode"]))
            ),
            lambda: worker.process.alive and worker.tasks.append(self._spawn(self._resize_pool(worker))),
            damage,
            lose,
            lambda: self.background.append(asyncio.create_task(self._clear())),
            lambda: self.clients and chance.choice(self.clients).cancel(),
        ]

    def _attached(self, name):
        return self.router and name in self.names and self._dispatcher_of(name).registry.workers.get(name)

    async def drain(self, name):
        if (worker := self._attached(name)) and not worker.draining:
            await self._dispatcher_of(name).drain(name)
            if worker.lost == "it was drained":
                self._start_worker(name)

    async def _resize_pool(self, worker):
        config = worker.config
        sizes = config.least_blocks, self.random.randint(config.least_blocks, config.num_blocks), config.num_blocks
        async with worker.resizing:
            worker.kv.discard(await worker.node.resize_pool(self.random.choice(sizes)))

    async def _clear(self):
        with suppress(RequestError):
            await self.routing.cache.clear()


def run(seed, scenario, world_class=World, **options):
    """Run a scenario in the world of a seed, and name that seed if it fails."""
    try:
        return world_class(seed, **options).run(scenario)
    except BaseException as error:
        error.add_note(f"the seed was {seed}; run it again with --seeds {seed}:{seed + 1}")
        raise
