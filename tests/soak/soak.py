"""Mixed requests on a real cluster, while its processes and its store are killed, stopped, drained and damaged,
and its two models are updated, put to sleep and removed.

    python -m tests.soak.soak --store valkey --requests 2000 --faults 40

Two tenants send them, at several priorities. Every request that is not cancelled or refused must have the
tokens of an undisturbed run on the weights that it began with.
"""

import argparse
import asyncio
import json
import math
import random
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, aclosing, contextmanager, suppress
from itertools import cycle
from pathlib import Path

import psutil

from clusterctl import AsyncClient, RequestError, SamplingParams, StructuredOutputs
from kv_store import StoreError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import TestCluster, wait_until
from tests.support.recurrent_families import RECURRENT_FAMILIES, recurrent_checkpoint
from tests.support.stores import running_store

CONCURRENCY = 8
REQUESTS_AT_A_FAULT = 3 * CONCURRENCY  # This many start without a pause, from the moment of each fault.
STORE_BYTES = 16 << 20
FAULTS = ("kill decode", "kill router", "drain", "damage", "kill frontend", "kill prefill", "kill store", "stop")
FAULTS += ("update", "sleep", "remove")
SIDE_MODEL = {"prefill": 0, "decode": 1, "idle_timeout": 2}
TENANTS = {"a": {"weight": 3}, "b": {"max_concurrency": 4}}
MAX_NUM_SEQS = 4  # So few that tenants and priorities preempt each other.


def mixed_requests(chance, count):
    documents = [chance.choices(range(3, 380), k=900) for _ in range(4)]
    for seed in range(count):
        prompt = chance.choice(documents)[: chance.choice([0, 64, 300, 900])]
        prompt += chance.choices(range(3, 380), k=chance.randint(1, 100))
        options = chance.choice(
            [
                {"temperature": 0, "ignore_eos": True},
                {"temperature": 1, "ignore_eos": True, "frequency_penalty": 0.2, "logprobs": 2},
                {"temperature": 1, "n": 3},
                {"temperature": 1, "structured_outputs": StructuredOutputs(regex="([a-z]{3}[0-9] ){200}")},
            ]
        )
        yield prompt, SamplingParams(max_tokens=chance.choice([1, 20, 150, 400]), seed=seed, **options)


class Soak:
    """The model `main` begins with the first of two checkpoints, and `side` has the second."""

    def __init__(self, cluster, store, checkpoints, seed, requests, faults, pause_s):
        self.cluster, self.store, self.chance = cluster, store, random.Random(seed)
        self.checkpoints, self.models = checkpoints, ["main", "main", "main", "side"]
        self.requests, self.faults = requests, faults
        self.pause_s = pause_s
        self.first_paused_request = math.inf
        self.kinds = list(mixed_requests(self.chance, min(200, max(12, requests // 4))))
        self.tally, self.memory_mib = Counter(), []

    async def run(self):
        endpoint = self.cluster.endpoint
        async with AsyncExitStack() as stack:
            clients = (AsyncClient(endpoint.grpc, api_key=f"{name}-key") for name in TENANTS)
            self.clients = [await stack.enter_async_context(client) for client in clients]
            self.undisturbed = [
                [await self.ask(*kind, "undisturbed", model) for model in ("main", "side")] for kind in self.kinds
            ]
            async with asyncio.TaskGroup() as tasks:
                self.harm = tasks.create_task(asyncio.to_thread(self.do_harm))
                for _ in range(CONCURRENCY):
                    tasks.create_task(self.keep_asking())

    async def ask(self, prompt, params, salt, model, hang_up_after=None):
        """Return the fingerprint of the weights, and the samples."""
        fingerprint, samples, count = "", [[] for _ in range(params.n or 1)], 0
        client, priority = self.chance.choice(self.clients), self.chance.choice([-1, 0, 0, 1])
        async with aclosing(client.stream(prompt, params, model=model, cache_salt=salt, priority=priority)) as stream:
            async for delta in stream:
                fingerprint = fingerprint or delta.system_fingerprint
                samples[delta.index].append((delta.token_ids, delta.logprobs, delta.finish_reason))
                if (count := count + 1) == hang_up_after:
                    break
        return fingerprint, samples

    async def keep_asking(self):
        while self.tally["requests"] < self.requests or not self.harm.done():
            await self.pause_during_recovery()
            self.tally["requests"] += 1
            kind, salt = self.chance.randrange(len(self.kinds)), str(self.tally["requests"] // 50)
            model = self.chance.choice(self.models)
            if self.tally["requests"] % 10 == 0:
                self.tally["cancelled"] += 1
                with suppress(TimeoutError), self.counting_refusal(model):
                    asking = self.ask(*self.kinds[kind], salt, model, hang_up_after=self.chance.randint(1, 20))
                    await asyncio.wait_for(asking, self.chance.choice([0.002, 60]))
                continue
            try:
                with self.counting_refusal(model):
                    answer = await self.ask(*self.kinds[kind], salt, model)
                    self.tally["same" if answer in self.undisturbed[kind] else "failed: other tokens"] += 1
            except RequestError as error:
                self.tally[f"failed: {error.code}"] += 1

    @contextmanager
    def counting_refusal(self, model):
        try:
            yield
        except RequestError as error:
            was_removed = error.code == "model_not_found" and model not in self.models
            if error.code not in ("overloaded", "rate_limited") and not was_removed:
                raise
            self.tally["refused"] += 1

    async def pause_during_recovery(self):
        """Leave the cores to a process that is being replaced, for `pause_s` or until the cluster is whole."""
        deadline = time.monotonic() + self.pause_s
        while self.tally["requests"] >= self.first_paused_request and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    def do_harm(self):
        chance = random.Random(self.chance.random())
        for _, fault in zip(range(self.faults), cycle(FAULTS)):
            # Each fault finds the cluster whole, and serving again.
            wait_until(self.is_whole)
            self.first_paused_request = math.inf
            served = self.tally["same"]
            wait_until(lambda served=served: self.tally["same"] >= served + CONCURRENCY)
            self.note_memory()
            status = self.cluster.status()
            workers = [worker for worker in status["workers"] if worker["model"] == "main"]
            victim = chance.choice([w for w in workers if w["role"] in fault] or workers)
            self.first_paused_request = self.tally["requests"] + REQUESTS_AT_A_FAULT
            if fault == "drain":
                self.cluster.cli("drain", victim["id"])
            elif fault == "damage":
                self.damage()
            elif fault == "update":
                self.update(self.frontend_of_the_client(status))
            elif fault == "sleep":
                self.let_sleep()
            elif fault == "remove":
                self.remove_and_add()
            elif fault == "kill store":
                self.store.kill()
                self.store.start()
            else:
                pids = {"kill router": status["router"]["pid"], "kill frontend": self.frontend_of_the_client(status)}
                process = psutil.Process(pids.get(fault, victim["pids"][0]))
                process.suspend() if fault == "stop" else process.kill()
                wait_until(lambda process=process: not process.is_running())
            self.tally[f"fault: {fault}"] += 1

    def update(self, frontend_pid):
        """Swap the weights of `main`. Its streams then lose their frontend, and must resume on the old weights."""
        self.first_paused_request = math.inf  # The switch must find streams open.
        if self.tally["fault: update"] % 2:
            self.cluster.rollback_model("main")
        else:
            self.cluster.update_model("main", self.checkpoints[1])
        psutil.Process(frontend_pid).kill()

    def let_sleep(self):
        self.models = ["main"]
        wait_until(lambda: self.state_of("side") == "sleeping")
        self.models, self.first_paused_request = ["main", "side"], math.inf
        wait_until(lambda: self.state_of("side") == "serving")

    def remove_and_add(self):
        self.models = ["main"]
        self.cluster.remove_model("side")
        self.cluster.add_model("side", self.checkpoints[1], **SIDE_MODEL)
        self.models = ["main", "side"]

    def state_of(self, name):
        return next(model["state"] for model in self.cluster.list_models() if model["name"] == name)

    def frontend_of_the_client(self, status):
        """Return the pid of a frontend that this process has a connection to."""
        ours = {connection.laddr.port for connection in psutil.Process().net_connections() if connection.raddr}
        pids = [frontend["pid"] for frontend in status["frontends"]]
        return max(
            pids,
            key=lambda pid: sum(
                each.raddr.port in ours for each in psutil.Process(pid).net_connections() if each.raddr
            ),
        )

    def damage(self):
        for stored in sorted(self.store.scan(), key=lambda stored: stored.last_use)[-30:]:
            with suppress(ValueError, AssertionError, StoreError):  # it may be evicted meanwhile
                self.store.damage(stored.key)
                self.tally["chunks damaged"] += 1

    def is_whole(self):
        try:
            status = self.cluster.status()
        except RequestError:  # Its frontend was the one that was killed.
            return False
        return not status["degraded"] and all(worker["state"] == "ready" for worker in status["workers"])

    def is_at_rest(self):
        status = self.cluster.status()
        held = [worker[count] for worker in status["workers"] for count in ("blocks_held", "running", "waiting")]
        return not any([*held, status["queued"], status["stores"][0]["leased_bytes"]])

    def note_memory(self):
        """Of the routing process, the largest frontend and the supervisor."""
        status = self.cluster.status()
        router, frontends = (
            psutil.Process(status["router"]["pid"]),
            [psutil.Process(f["pid"]) for f in status["frontends"]],
        )
        groups = [router], frontends, [router.parent()]
        self.memory_mib.append([max(process.memory_info().rss >> 20 for process in group) for group in groups])


def soak(home, store_kind, requests, faults, seed=0, family="gemma3_text", worker_timeout=5, pause_s=0):
    with running_store(store_kind, STORE_BYTES) as store:
        model = (recurrent_checkpoint if family in RECURRENT_FAMILIES else tiny_checkpoint)(family, "bfloat16")
        checkpoints = model, tiny_checkpoint("llama", "bfloat16")
        main = {"served_model_name": "main", "model": model, "decode": 2, "disaggregate": "always"}
        side = {"served_model_name": "side", "model": checkpoints[1], **SIDE_MODEL}
        flags = {"models": [main, side], "num_blocks": 600}
        (home / "keys").write_text("".join(f"{name}: {name}-key\n" for name in TENANTS))
        flags |= {"max_num_seqs": MAX_NUM_SEQS, "api_key_file": home / "keys", "tenants": TENANTS}
        url = store.spec.url.replace("://", f"://:{store.spec.password}@", 1) if store.spec.password else store.spec.url
        with TestCluster(
            home, store=[url], store_size=str(STORE_BYTES), worker_timeout=worker_timeout, frontends=2, **flags
        ) as cluster:
            run = Soak(cluster, store, checkpoints, seed, requests, faults, pause_s)
            asyncio.run(run.run())
            wait_until(run.is_whole)
            wait_until(run.is_at_rest)
            run.note_memory()
            middle, last = run.memory_mib[len(run.memory_mib) // 2], run.memory_mib[-1]
            return {
                "tally": dict(sorted(run.tally.items())),
                "counters": cluster.status()["counters"],
                "router_frontend_and_supervisor_mib": {"first": run.memory_mib[0], "halfway": middle, "last": last},
                "growth_mib": sum(last) - sum(middle),
            }


def problems(report):
    found = [f"{count} {name}" for name, count in report["tally"].items() if name.startswith("failed")]
    return found + [f"memory grew by {report['growth_mib']} MiB in the second half"] * (report["growth_mib"] > 20)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", choices=["vineyard", "valkey"], default="vineyard")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=40)
    parser.add_argument("--family", default="gemma3_text", help="of the tiny model; qwen3_5 has recurrent state")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        report = soak(
            Path(home), arguments.store, arguments.requests, arguments.faults, arguments.seed, arguments.family
        )
    print(json.dumps(report, indent=2))
    raise SystemExit("; ".join(problems(report)) or None)


if __name__ == "__main__":
    main()
