"""Measure the CPU time that each token costs the routing process, and a frontend that streams it over HTTP.

    python -m benchmarks.router_rate [--streams 256] [--workers 8] [--rounds 4] [--store] [--release FOLDER]

This process is the real routing process, and a second a real frontend. A third is the clients and the workers, which
send what real ones do but compute nothing, and so always have tokens waiting. With --store every whole chunk of KV is
leased and published, to a store that keeps nothing. With --release, the script of that checkout runs too.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import uvloop

from cluster.process.garbage_collection import calm_collector
from kv_store.spec import StoreSpec
from llm_engine.config import DEFAULT_MODEL, EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.sampling import Output, Token
from llm_engine.text.tokenizer import prepare_tokenizer
from node_runtime.node import HEARTBEAT_S
from node_runtime.token_stream import FrontendLinks, TokenStream
from router.catalog import Catalog
from router.dispatch.router import Router
from router.frontend.router_client import RouterClient, dial_router
from router.frontend.server import Frontends
from router.frontend.settings import FrontendSettings
from router.settings import CacheSettings, DispatchSettings
from router.stats.totals import TotalsFolder
from tests.support.one_model import NoSupervisor, one_model
from worker_link import messages as m
from worker_link.stream import Link, accept, dial

HOST, SECRET = "127.0.0.1", "benchmark"
PROMPT_TOKENS, OUTPUT_TOKENS = 64, 256
STEP_S = 0.001
REPORT = m.WorkerReport(0, 0, 0, 0.0, [], [])
RELEASE_SHARE = 0.1
_prompts = count()


def token(number: int) -> Token:
    return Token(1000 + number)  # past the special tokens and single bytes


class FakeWorker:
    """This worker sends the frames that a `Node` does, with tokens that it makes up."""

    def __init__(self) -> None:
        self._frontends, self._outbox, self._flush_due = FrontendLinks(), list[m.ToRouter](), False
        self._streams, self._owed = dict[int, TokenStream](), dict[int, int]()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        frontend, link = await accept(reader, writer, SECRET)
        await (self._frontends.serve(frontend, link) if frontend else self._serve_router(link))

    async def _serve_router(self, link: Link[m.ToWorker, m.ToRouter]) -> None:
        self._link, stepping = link, asyncio.create_task(self._step())
        try:
            while True:
                for message in await link.receive():
                    self._handle(message)
        except ConnectionError:
            stepping.cancel()

    def _handle(self, message: m.ToWorker) -> None:
        match message:
            case m.Open():
                self._streams[message.remote_id] = TokenStream(message, self._frontends, self._send)
            case m.Prefill():
                self._send(m.Started(message.remote_id, (0,), 0, 0))
                self._publish(message.remote_id, message.publish)
                self._streams[message.remote_id].send_first([Output(0, token(0), None)], m.PromptResult(0, [], b""))
                self._send(m.Prefilled(message.remote_id, [token(0).id]))
                if message.staying:
                    self._handle(m.Resume(message.remote_id, []))
            case m.Resume():
                self._send(m.Started(message.remote_id, (0,), 0, 0))
                self._owed[message.remote_id] = OUTPUT_TOKENS - 1
            case m.Publish():
                self._publish(message.remote_id, message.transfers)
            case m.Release():
                del self._streams[message.remote_id]
                self._flush_soon()

    def _publish(self, remote_id: int, transfers: list[m.Transfer]) -> None:
        if transfers:
            self._send(m.Published(remote_id, [m.TransferResult(transfer, None) for transfer in transfers]))

    async def _step(self) -> None:
        beat_at = 0.0
        while True:
            await asyncio.sleep(STEP_S)
            for remote_id, left in self._owed.items():
                output = Output(0, token(left), None if left > 1 else "length")
                self._streams[remote_id].send_decoded([output], drafted=0)
            if self._owed:
                self._send(m.Stepped(STEP_S, 0.0, 0.0))
            self._owed = {remote_id: left - 1 for remote_id, left in self._owed.items() if left > 1}
            if time.monotonic() > beat_at:
                beat_at = time.monotonic() + HEARTBEAT_S
                self._flush_soon()

    def _send(self, message: m.ToRouter) -> None:
        self._outbox.append(message)
        if not m.can_wait(message):
            self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        frame, self._outbox, self._flush_due = self._outbox, [], False
        self._link.send([*frame, REPORT])


def empty_store(spec: StoreSpec) -> Any:
    """The routing process only pings and scans a store that is its own, and that never fills."""
    return SimpleNamespace(spec=spec, ping=list, scan=list, delete=list, close=list)


async def client(port: int, rounds: int) -> int:
    """Return the tokens that it received. No two prompts are alike."""
    tokens = 0
    for _ in range(rounds):
        prompt = [*divmod(next(_prompts), 1000), *range(1002, 1000 + PROMPT_TOKENS)]
        body = json.dumps({"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "stream": True})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\nContent-Length: {len(body)}"
        reader, writer = await asyncio.open_connection(HOST, port)
        writer.write(f"{head}\r\n\r\n{body}".encode())
        tokens += (await reader.read()).count(b'"choices"')
        writer.close()
    return tokens


async def surroundings(pipe: Connection, arguments: argparse.Namespace) -> None:
    servers = [await asyncio.start_server(FakeWorker().serve, HOST, 0) for _ in range(arguments.workers)]
    pipe.send([server.sockets[0].getsockname()[1] for server in servers])
    http_port = await asyncio.to_thread(pipe.recv)
    pipe.send(sum(await asyncio.gather(*(client(http_port, arguments.rounds) for _ in range(arguments.streams)))))
    await asyncio.Future()


async def frontend(pipe: Connection, catalog: Catalog, folder: Path) -> None:
    dials = partial(dial_router, f"{folder}/socket"), partial(dial, secret=SECRET)
    router = RouterClient("frontend", catalog, TotalsFolder(folder / "totals"), *dials)
    frontends = Frontends(FrontendSettings(HOST, 0, 0), router, None)  # type: ignore[arg-type]
    await frontends.models.set_catalog(catalog)
    await router.start()
    await frontends.start()
    await asyncio.sleep(0.5)  # It dials the workers meanwhile.
    calm_collector()
    start_cpu_s = time.process_time()
    pipe.send(frontends.http_port)
    await asyncio.to_thread(pipe.recv)
    pipe.send(time.process_time() - start_cpu_s)
    await asyncio.Future()


def _run(work: Callable[..., Coroutine[Any, Any, None]], *arguments: object) -> None:
    uvloop.run(work(*arguments))


def spawn(work: Callable[..., Coroutine[Any, Any, None]], *arguments: object) -> Connection:
    """Run `work` in a process that ends with this one, and return the pipe to it."""
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=_run, args=(work, theirs, *arguments), daemon=True).start()
    theirs.close()
    return ours


async def measure(arguments: argparse.Namespace, folder: Path) -> float:
    """Print the figures, and return the routing process's microseconds for each token."""
    others = spawn(surroundings, arguments)
    config = plan_engine(EngineOptions(arguments.model, device="cpu"))
    prepare_tokenizer(config)
    settings = DispatchSettings(disaggregate="never", max_queued=arguments.streams, worker_timeout_s=600)
    stores = [StoreSpec("nothing://", 2**40, owned=True)] if arguments.store else []
    board = TotalsFolder(folder / "totals")
    catalog = one_model(config, settings)
    router = Router(catalog, stores, CacheSettings(), NoSupervisor(), empty_store, board)
    await router.start()
    for index, port in enumerate(await asyncio.to_thread(others.recv)):
        router.dispatchers[""].attach(f"decode-{index}", "decode", await dial(HOST, port, secret=SECRET), (HOST, port))
    await asyncio.start_unix_server(router.accept_frontend, folder / "socket")
    streamer = spawn(frontend, catalog, folder)
    http_port = await asyncio.to_thread(streamer.recv)
    calm_collector()

    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    others.send(http_port)
    tokens = await asyncio.to_thread(others.recv)
    wall_s, routing_us = time.perf_counter() - start_s, 1e6 * (time.process_time() - start_cpu_s) / tokens
    streamer.send(None)
    frontend_us = 1e6 * await asyncio.to_thread(streamer.recv) / tokens
    await router.close()
    assert tokens == arguments.streams * arguments.rounds * OUTPUT_TOKENS, f"only {tokens:,} tokens arrived"
    print(f"{tokens:,} tokens on {arguments.streams} streams: {tokens / wall_s:,.0f} a second")
    print(f"the frontend: {frontend_us:.1f} µs a token, so each carries {1e6 / frontend_us:,.0f} a second")
    print(f"the routing process: {routing_us:.2f} µs a token, so it allows {1e6 / routing_us:,.0f} (target: 400,000)")
    return routing_us


def release_us(arguments: argparse.Namespace) -> float:
    """Run the script of a release in which one process did all, and return its microseconds for each token."""
    root = arguments.release.resolve()
    flags = [f"--{name}={getattr(arguments, name)}" for name in ("model", "streams", "workers", "rounds")]
    environment = os.environ | {"PYTHONPATH": f"{root}:{root}/proto", "PYTHONDONTWRITEBYTECODE": "1"}
    output = subprocess.check_output([sys.executable, root / "benchmarks/router_rate.py", *flags], env=environment)
    return float(re.findall(r"([\d.]+) µs a token", output.decode())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for its tokenizer")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=4, help="requests on each stream")
    parser.add_argument("--store", action="store_true", help="also fill a store's cache")
    parser.add_argument("--release", type=Path, metavar="FOLDER", help="a checkout of 0e4facf, to compare with")
    arguments = parser.parse_args()
    before_us = release_us(arguments) if arguments.release else None
    with tempfile.TemporaryDirectory() as folder:
        routing_us = uvloop.run(measure(arguments, Path(folder)))
    if before_us:
        share = routing_us / before_us
        print(f"the release's router: {before_us:.1f} µs; this is {share:.3f} of it (target: at most {RELEASE_SHARE})")


if __name__ == "__main__":
    main()
