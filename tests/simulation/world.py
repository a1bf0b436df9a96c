"""A world runs the real dispatcher, nodes, scheduler and sampler on a fake model. A seed chooses all the rest."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

from decode_node.job import DecodeJob
from kv_store import StoreSpec
from kv_store.buffer import KVBuffer
from llm_engine.core.runner import ModelRunner
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from node_runtime.kv_transfer.copier import KVCopier
from node_runtime.node import Node
from prefill_node.job import PrefillJob
from router.requests.dispatcher import Dispatcher
from router.settings import DispatchSettings
from tests.simulation.virtual import VirtualLink, VirtualLoop, VirtualMasks, VirtualStore
from tests.support.drafts import fake_draft_model, with_draft_model
from tests.support.fake_model import VOCAB_SIZE, FakeModel, expected, fake_config

WINDOWS = [(None,), (None,), (None, 8), (20, 20, None), (70,), (None, 5, 100)]
SNAPSHOT_TOKENS = [0, 64, 0, 0, 128, 0, 0]  # by seed: two worlds in seven have recurrent state


class Crash(Exception):
    pass


class WatchedRunner(ModelRunner):
    """This runner shows each step to the scenario, which may crash it."""

    def __init__(self, config, on_step):
        super().__init__(config, FakeModel(config))
        self._on_step = on_step

    def execute(self, plan):
        results = super().execute(plan)
        self._on_step([self._rows[each.row].token_ids[: each.end] for each in plan.scheduled])
        return results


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
        self.settings = DispatchSettings(
            disaggregate=chance.choice(["always", "always", "auto", "never"]),
            routing=chance.choice(["cache-aware", "least-loaded", "round-robin"]),
            store_cache=chance.random() < 0.8,
            worker_timeout_s=2,
            request_timeout_s=600,
            queue_timeout_s=500,
            kv_shards=chance.choice([1, 1, 2]),
        )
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
        self.endings, self.lost = Counter(), []
        self.stop_points = [None, None, None, 1, 5]  # after how many tokens a client may stop a sample
        self.task_failures = 0  # how many the scenario provokes
        self.on_step = lambda batch: None  # it sees the tokens of each sequence of a step, and may raise Crash
        self.documents = [chance.choices(range(VOCAB_SIZE), k=400) for _ in range(2)]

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
        self.dispatcher = Dispatcher(self.config, self.settings, list(self.stores), "", self._on_lost, self.stores.get)
        await self.dispatcher.start()
        for name in self.names:
            self._start_worker(name)
        await scenario(self)
        await self.check_at_rest()
        await self.dispatcher.close()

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
            await asyncio.sleep(self.random.choice([0, 0, 0.01, 0.3]))
        await asyncio.wait(self.clients)
        faults_left = 0
        for client in self.clients:
            if client.cancelled():
                self.endings["cancelled"] += 1
            else:
                self.endings[client.result()] += 1

    async def client(self, request):
        """Submit a request, check every token, and return how the request ended."""
        wanted = [
            expected(self.config, request.prompt_token_ids, request.sampling, sample) for sample in range(request.n)
        ]
        stop_at = [self.random.choice(self.stop_points) for _ in wanted]
        got, ended = [[] for _ in wanted], set()
        try:
            with self.dispatcher.submit(request) as generation:
                async for sample, token, finish_reason in generation:
                    assert sample not in ended, "a sample went on after its end"
                    got[sample] += [token.id] if token else []
                    assert got[sample] == wanted[sample][: len(got[sample])], f"{request.id} has a wrong token"
                    assert (finish_reason is not None) == (got[sample] == wanted[sample])
                    if len(got[sample]) == stop_at[sample]:
                        generation.stop(sample)
                    if finish_reason or len(got[sample]) == stop_at[sample]:
                        ended.add(sample)
        except RequestError as error:
            return error.code if request.timeout_s is None or error.code != "deadline_exceeded" else "own deadline"
        assert len(ended) == request.n
        if request.sampling.prompt_logprobs is not None:
            assert [token.id for token in generation.prompt_logprobs] == request.prompt_token_ids[1:]
        return "answered"

    async def check_at_rest(self):
        await self.dispatcher.idle()
        await asyncio.sleep(15)
        assert not self.problems, self.problems
        assert self.dispatcher.status().counters.task_failures == self.task_failures
        assert sorted(self.dispatcher.registry.workers) == sorted(self.names)
        for worker in self.workers.values():
            scheduler = worker.node.scheduler
            assert (scheduler.allocator.pool.held, scheduler.running, scheduler.waiting) == (0, [], [])
        for load in self.dispatcher.registry.workers.values():
            assert (load.requests, load.streams, load.queued_tokens) == (0, 0, 0)
            assert (load.free_slots, load.free_blocks) == (self.config.max_num_seqs, self.config.num_blocks)
        for status, store in zip(self.dispatcher.status().stores, self.stores.values(), strict=True):
            assert (status.state, status.leased_bytes) == ("ready", 0)
            if not self.fault_rate:
                assert sum(map(len, store.values.values())) == status.cached_bytes <= status.capacity_bytes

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
        request = EngineRequest(
            f"request-{number}", prompt, sampling, chance.choice([1, 1, 1, 3]), "", chance.randint(-1, 1), timeout_s
        )
        if not (self.config.speculate and number % 2):
            return request
        # It predicts its first sample, with a wrong token now and then.
        output = expected(self.config, prompt, sampling)
        return replace(request, prediction_token_ids=tuple(t ^ (i % 29 == number) for i, t in enumerate(output)))

    def _start_worker(self, name):
        if old := self.workers.get(name):
            old.running.cancel()
        buffers = [KVBuffer(store, 60) for store in self.stores.values()]
        runner = WatchedRunner(self.config, lambda batch: self.on_step(batch))
        copier, jobs, ends = KVCopier(buffers, runner.model.kv), (PrefillJob, DecodeJob), VirtualLink.pair()
        node = Node(self.config, runner, copier, CoreShare(1), jobs, fake_draft_model(self.config))

        async def live():
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(node.run())
                    tasks.create_task(node.serve(ends[1]))
            except* (Crash, MemoryError):
                pass
            except* Exception as group:
                self.problems.append(group.exceptions)

        running = asyncio.create_task(live())
        running.add_done_callback(lambda _: ends[1].close())
        self.workers[name] = SimpleNamespace(node=node, ends=ends, running=running)
        self.dispatcher.registry.add(name, name.split("-")[0], ends[0], self.unreachable[name])

    def _on_lost(self, name, cause):
        self.lost.append((name, cause))
        if "could not be handled" in cause:
            self.problems.append(cause)
        self.loop.call_later(self.random.choice([0.01, 1]), self._start_worker, name)

    def _faults(self):
        chance = self.random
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
            lambda: for_a_while(lambda frozen: [end.freeze(frozen) for end in worker.ends]),
            lambda: self.background.append(asyncio.create_task(self.drain(name))),
            lambda: for_a_while(lambda down: setattr(store, "down", down)),
            lambda: for_a_while(lambda full: setattr(store, "full", full)),
            lambda: (
                name in self.dispatcher.registry.workers
                and self.dispatcher.reassign(name, name, chance.choice(["prefill", "decode"]))
            ),
            damage,
            lose,
            lambda: self.background.append(asyncio.create_task(self._clear())),
            lambda: self.clients and chance.choice(self.clients).cancel(),
        ]

    async def drain(self, name):
        if (worker := self.dispatcher.registry.workers.get(name)) and not worker.draining:
            await self.dispatcher.drain(name)
            if worker.lost == "it was drained":
                self._start_worker(name)

    async def _clear(self):
        with suppress(RequestError):
            await self.dispatcher.cache.clear()


def run(seed, scenario, **options):
    """Run a scenario in the world of a seed, and name that seed if it fails."""
    try:
        return World(seed, **options).run(scenario)
    except BaseException as error:
        error.add_note(f"the seed was {seed}; run it again with --seeds {seed}:{seed + 1}")
        raise
