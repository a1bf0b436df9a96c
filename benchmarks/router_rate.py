"""Measure the tokens a second that one router carries to HTTP streams.

    python benchmarks/router_rate.py [--streams 256] [--workers 8] [--rounds 4]

This process is the real router. A second one is the clients and the workers, which speak the real link
protocol but compute nothing, and so always have tokens waiting. Nothing is handed over: there is no store.
"""

import argparse
import asyncio
import json
import multiprocessing
import time
from multiprocessing.connection import Connection

import uvloop

from cluster.process.garbage_collection import calm_collector
from llm_engine.frontend.tokenizer import prepare_tokenizer
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.config import DEFAULT_MODEL, EngineOptions
from llm_engine.spec.sampling import Output, Token
from router.requests.dispatcher import Dispatcher
from router.server import Fronts, FrontSettings
from router.settings import DispatchSettings
from worker_link import messages as m
from worker_link.stream import Link, accept

HOST, SECRET = "127.0.0.1", "benchmark"
PROMPT_TOKENS, OUTPUT_TOKENS = 64, 256
STEP_S = 0.001
REPORT = m.Report(0, 0, 0, 0.0, [], [])


def token(number: int) -> Token:
    return Token(1000 + number)  # past the special tokens and single bytes


async def fake_worker(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    link, owed = await accept(reader, writer, SECRET), dict[int, int]()
    stepping = asyncio.create_task(step(link, owed))
    try:
        while True:
            for message in await link.receive():
                if isinstance(message, m.Prefill):
                    link.send(
                        [
                            m.Started(message.remote_id, (0,), 0, 0),
                            m.Prefilled(message.remote_id, [token(0)], []),
                            REPORT,
                        ]
                    )
                elif isinstance(message, m.Resume):
                    owed[message.remote_id] = OUTPUT_TOKENS - 1
    except ConnectionError:
        stepping.cancel()


async def step(link: Link[m.ToWorker, m.ToRouter], owed: dict[int, int]) -> None:
    while True:
        await asyncio.sleep(STEP_S)
        outputs = [
            (remote_id, Output(0, token(left), None if left > 1 else "length")) for remote_id, left in owed.items()
        ]
        for remote_id in list(owed):
            owed[remote_id] -= 1
            if not owed[remote_id]:
                del owed[remote_id]
        if outputs:
            link.send([m.Stepped(outputs, len(outputs), len(outputs), STEP_S), REPORT])


async def client(port: int, rounds: int) -> int:
    """Return the tokens that it received."""
    fields = {"prompt": list(range(1000, 1000 + PROMPT_TOKENS)), "max_tokens": OUTPUT_TOKENS, "stream": True}
    body, tokens = json.dumps(fields), 0
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    for _ in range(rounds):
        reader, writer = await asyncio.open_connection(HOST, port)
        writer.write((head + body).encode())
        tokens += (await reader.read()).count(b'"choices"')
        writer.close()
    return tokens


async def surroundings(pipe: Connection, streams: int, rounds: int) -> None:
    server = await asyncio.start_server(fake_worker, HOST, 0)
    pipe.send(server.sockets[0].getsockname()[1])
    http_port = await asyncio.to_thread(pipe.recv)
    pipe.send(sum(await asyncio.gather(*(client(http_port, rounds) for _ in range(streams)))))
    await asyncio.to_thread(pipe.recv)


def run_surroundings(pipe: Connection, streams: int, rounds: int) -> None:
    uvloop.run(surroundings(pipe, streams, rounds))


async def measure(arguments: argparse.Namespace, pipe: Connection) -> None:
    config = plan_engine(EngineOptions(arguments.model, device="cpu"))
    prepare_tokenizer(config)
    settings = DispatchSettings(disaggregate="never", max_queued=arguments.streams, worker_timeout_s=600)
    dispatcher = Dispatcher(config, settings, [], SECRET, print)
    await dispatcher.start()
    link_port = await asyncio.to_thread(pipe.recv)
    for index in range(arguments.workers):
        await dispatcher.attach(f"decode-{index}", "decode", HOST, link_port)
    fronts = Fronts(config, FrontSettings(HOST, 0, 0), dispatcher, admin=None)  # type: ignore[arg-type]
    await fronts.start()
    calm_collector()

    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    pipe.send(fronts.http_port)
    tokens = await asyncio.to_thread(pipe.recv)
    wall_s, cpu_s = time.perf_counter() - start_s, time.process_time() - start_cpu_s
    await dispatcher.close()
    await fronts.close()
    pipe.send(None)
    assert tokens == arguments.streams * arguments.rounds * OUTPUT_TOKENS, f"only {tokens:,} tokens arrived"
    print(f"{tokens:,} tokens on {arguments.streams} streams: {tokens / wall_s:,.0f} a second")
    print(f"the router used {cpu_s / wall_s:.0%} of a core: {1e6 * cpu_s / tokens:.1f} µs a token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for its tokenizer")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=4, help="requests on each stream")
    arguments = parser.parse_args()
    ours, theirs = multiprocessing.Pipe()
    others = theirs, arguments.streams, arguments.rounds
    multiprocessing.get_context("spawn").Process(target=run_surroundings, args=others, daemon=True).start()
    theirs.close()
    uvloop.run(measure(arguments, ours))


if __name__ == "__main__":
    main()
