"""Only a router and a worker that know the secret, and have dialled each other directly, get a link."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import pytest

from worker_link.stream import NONCE_BYTES, accept, dial

SECRET = "a secret for tests"
PROOF_BYTES = 32


@asynccontextmanager
async def listening(handle):
    """Yield the port, and a queue of what `handle` makes of each connection."""
    handled = asyncio.Queue()

    async def on_connection(reader, writer):
        try:
            handled.put_nowait(await handle(reader, writer))
        except ConnectionError as error:
            handled.put_nowait(error)
        writer.close()

    async with await asyncio.start_server(on_connection, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1], handled


def worker():
    return listening(partial(accept, secret=SECRET))


def test_a_link_needs_the_same_secret():
    async def scenario():
        async with worker() as (port, accepted):
            link = await dial("127.0.0.1", port, secret=SECRET)
            assert (await accepted.get())[0] == ""
            link.close()
        async with worker() as (port, accepted):
            with pytest.raises(ConnectionError):
                await dial("127.0.0.1", port, secret="another secret")
            assert isinstance(await accepted.get(), ConnectionError)

    asyncio.run(scenario())


def test_a_proof_that_is_sent_back_is_refused():
    async def echo(reader, writer):
        for size in (NONCE_BYTES, PROOF_BYTES):
            writer.write(await reader.readexactly(size))

    async def scenario():
        async with listening(echo) as (port, _):
            with pytest.raises(ConnectionError, match="does not know this cluster's secret"):
                await dial("127.0.0.1", port, secret=SECRET)

    asyncio.run(scenario())


def test_proofs_that_are_relayed_are_refused_at_both_ends():
    async def relay(worker_port, router_reader, router_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", worker_port)
        for size in (NONCE_BYTES, PROOF_BYTES):
            from_router, from_worker = await router_reader.readexactly(size), await reader.readexactly(size)
            writer.write(from_router)
            router_writer.write(from_worker)
        writer.close()

    async def scenario():
        async with worker() as (worker_port, accepted), listening(partial(relay, worker_port)) as (port, _):
            with pytest.raises(ConnectionError, match="does not know this cluster's secret"):
                await dial("127.0.0.1", port, secret=SECRET)
            assert "does not know this cluster's secret" in str(await accepted.get())

    asyncio.run(scenario())


def test_one_nonce_gets_another_proof_on_each_connection():
    async def proof_for_zeros(port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(bytes(NONCE_BYTES))
        answer = await reader.readexactly(NONCE_BYTES + PROOF_BYTES)
        writer.close()
        return answer[NONCE_BYTES:]

    async def scenario():
        async with worker() as (port, _):
            assert await proof_for_zeros(port) != await proof_for_zeros(port)

    asyncio.run(scenario())
