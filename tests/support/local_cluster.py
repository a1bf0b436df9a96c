"""A local cluster runs real workers, a dispatcher and stores in the test's own process, without Ray or the servers.

with LocalCluster(tiny_checkpoint(), decode=2, disaggregate="always", num_blocks=64) as cluster:
    reply = cluster.generate([5, 6, 7], max_tokens=8)   # .token_ids, .route, .samples, .routes, .finish_reasons
    stream = cluster.submit([5, 6, 7], max_tokens=500); stream.wait_for(10); cluster.kill("decode-0"); stream.result()
    cluster.call(cluster.dispatcher.drain("decode-1"))  # any coroutine, on the dispatcher's loop
    cluster.wait_until_at_rest()

Keywords are fields of EngineOptions or DispatchSettings, or `tenants`, `store_cache` and `pins_file`.
`stores` holds kinds to start, or StoreSpecs.
With `prefill_tp` or `decode_tp`, the other ranks of a worker are threads too.
Speculation is off unless `speculate` is given, so that a step is one token and a stream lasts until a test's fault.
"""

import asyncio
import itertools
import random
import socket
import threading
import time
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial

from decode_node.job import DecodeJob
from llm_engine.config import EngineOptions
from llm_engine.core.loader import prepare_model
from llm_engine.parallel.cores import CoreShare
from llm_engine.parallel.sharding import shard_config
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from node_runtime.server import WorkerServer
from node_runtime.tp.follower import Follower
from prefill_node.job import PrefillJob
from router.calls import Ping
from router.dispatch.router import Router
from router.frontend.router_client import RouterClient
from router.messages import ToFrontend
from router.settings import CacheSettings, DispatchSettings
from tests.support.one_model import NoSupervisor, one_model
from tests.support.stores import running_store
from worker_link.stream import StreamLink, dial

SECRET = "a secret for tests"
PATIENCE_S = 200
_ids = itertools.count()


def random_prompt(length, seed=0, vocab_size=384):
    return random.Random(f"{length} {seed}").choices(range(3, vocab_size), k=length)


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


async def connect_frontend(router, catalog):
    """Return a frontend's `RouterClient`, connected to a router on the same event loop."""
    serving = []

    async def dial_router():
        if serving:
            raise ConnectionError("nothing replaces this router")
        ours, theirs = socket.socketpair()
        serving.append(asyncio.create_task(router.accept_frontend(*await asyncio.open_unix_connection(sock=theirs))))
        return StreamLink(*await asyncio.open_unix_connection(sock=ours), ToFrontend)

    dials = dial_router, partial(dial, secret=SECRET)
    client = RouterClient(f"front-{next(_ids)}", catalog, router.board, *dials)
    await client.start()
    return client


class Stream:
    """A stream follows a request that is under way, and then holds its answer."""

    def __init__(self, cluster, request, image_files=None):
        self.tokens = [[] for _ in range(request.n)]
        self.finish_reasons = [None] * request.n
        self._future = asyncio.run_coroutine_threadsafe(
            self._read(cluster.frontend, request, image_files), cluster.loop
        )

    @property
    def samples(self):
        return [[token.id for token in tokens] for tokens in self.tokens]

    @property
    def token_ids(self):
        return self.samples[0]

    @property
    def route(self):
        return self.routes[0]

    def wait_for(self, count):
        wait_until(lambda: len(self.tokens[0]) >= count or self._future.done())
        return self

    def cancel(self):
        self._future.cancel()

    def result(self):
        self._future.result(PATIENCE_S)
        return self

    async def _read(self, frontend, request, image_files):
        with frontend.submit(request, image_files=image_files) as generation:
            self.routes = generation.routes
            async for sample, token, finish_reason in generation:
                self.tokens[sample] += [token] if token else []
                self.finish_reasons[sample] = finish_reason
            self.prompt_logprobs = generation.prompt_logprobs


class LocalCluster:
    def __init__(self, model, prefill=1, decode=1, stores=("vineyard",), threads=1, host="127.0.0.1", **options):
        tenants, store_cache = options.pop("tenants", {}), options.pop("store_cache", True)
        self.cache = CacheSettings(store_cache and options.get("prefix_cache", True), options.pop("pins_file", None))
        engine_fields = {field.name for field in fields(EngineOptions)}
        engine = {"num_blocks": 1024, "speculate": "off"}
        engine |= {name: value for name, value in options.items() if name in engine_fields}
        dispatch = {name: value for name, value in options.items() if name not in engine_fields}
        planned = EngineOptions(str(model), **engine)
        self.config = plan_engine(planned, workers=prefill * planned.prefill_tp + decode * planned.decode_tp)
        defaults = {"disaggregate": "always", "worker_timeout_s": 120, "kv_shards": self.config.kv_shards}
        self.settings = DispatchSettings(**defaults | dispatch)
        self.catalog, self._supervisor = one_model(self.config, self.settings, tenants), NoSupervisor()
        self.followers = {}  # by worker: its ranks from 1 on
        self.workers, self.lost, self.stores = {}, self._supervisor.lost, []  # `stores`: those that were started here
        self._names = [f"prefill-{i}" for i in range(prefill)] + [f"decode-{i}" for i in range(decode)]
        self._wanted_stores, self._threads, self._host = stores, threads, host

    def __enter__(self):
        prepare_model(self.config)
        with ExitStack() as stack:
            self.specs = []
            for store in self._wanted_stores:
                if isinstance(store, str):
                    self.stores.append(stack.enter_context(running_store(store, 256 << 20, owned=True)))
                self.specs.append(self.stores[-1].spec if isinstance(store, str) else store)
            self.loop = asyncio.new_event_loop()
            thread = threading.Thread(target=self.loop.run_forever, daemon=True)
            thread.start()
            stack.callback(self.loop.close)
            stack.callback(thread.join)
            stack.callback(self.loop.call_soon_threadsafe, self.loop.stop)
            stack.callback(lambda: [self.kill(name) for name in list(self.workers)])
            self.router = self.on_loop(Router, self.catalog, self.specs, self.cache, self._supervisor)
            self.dispatcher = self.router.dispatchers[""]
            self.call(self.router.start())
            stack.callback(lambda: self.call(self.router.close()))
            self.frontend = self.call(connect_frontend(self.router, self.catalog))
            stack.callback(lambda: self.call(self.frontend.close()))
            for name in self._names:
                self.start_worker(name)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(PATIENCE_S)

    def on_loop(self, function, *arguments):
        async def call():
            return function(*arguments)

        return self.call(call())

    def start_worker(self, name):
        config, jobs = self.config, (PrefillJob, DecodeJob)
        degree = config.prefill_tp if name.startswith("prefill") else config.decode_tp
        worker = WorkerServer(name, config, self.specs, CoreShare(self._threads), SECRET, jobs, degree)
        self.workers[name] = worker
        self.followers[name] = [
            Follower(shard_config(config, rank, degree), self.specs, CoreShare(self._threads), SECRET)
            for rank in range(1, degree)
        ]
        if degree > 1:
            worker.lead([follower.start() for follower in self.followers[name]], PATIENCE_S)
        address = self._host, worker.start(self._host)
        link = self.call(dial(*address, secret=SECRET))
        self.on_loop(self.dispatcher.attach, name, name.split("-")[0], link, address)

    def kill(self, name):
        """To the router this is a death: the link closes, and the worker's KV is gone."""
        self.workers.pop(name).close()
        for follower in self.followers.pop(name, ()):
            follower.close()

    def submit(self, token_ids, max_tokens=8, n=1, cache_salt="", priority=0, timeout_s=None, adapter="", **sampling):
        fields = list(token_ids), Sampling(max_tokens, **sampling), n, cache_salt, priority, timeout_s
        return Stream(self, EngineRequest(f"test-{next(_ids)}", *fields, adapter=adapter))

    def run(self, request, image_files):
        """Submit a request that a `TextProcessor` has prepared."""
        return Stream(self, replace(request, id=f"test-{next(_ids)}"), image_files)

    def generate(self, token_ids, max_tokens=8, **options):
        return self.submit(token_ids, max_tokens, **options).result()

    def status(self):
        return self.on_loop(self.dispatcher.status)

    def wait_until_at_rest(self):
        """Wait until no request, block or lease is held."""
        self.call(self.frontend.idle())
        self.call(self.frontend.call(Ping()))  # By its answer, the dispatcher has read all that came before.
        self.call(self.dispatcher.idle())

        def at_rest():
            status = self.status()
            pools = [worker.node.scheduler.allocator.pool for worker in self.workers.values()]
            reported = [w.blocks_held + w.running + w.waiting for w in status.workers]
            return not any([*reported, *(pool.held for pool in pools), *(s.leased_bytes for s in status.stores)])

        wait_until(at_rest)

    def forget_on_workers(self):
        """Replace every worker, so that only the stores have KV."""
        self.wait_until_at_rest()
        for name in list(self.workers):
            self.kill(name)
            wait_until(lambda name=name: name not in self.dispatcher.registry.workers)
            self.start_worker(name)
