"""Start a Python module in a child process, with an RPC channel to it on a socket pair."""

import asyncio
import socket
import sys
from collections.abc import Iterable

from worker_link.rpc import Handler, RpcChannel, RpcMessage
from worker_link.stream import StreamLink


async def spawn_child(module: str, handlers: Iterable[Handler]) -> tuple[RpcChannel, asyncio.subprocess.Process]:
    """Run `module` in a new process, which calls `channel_to_parent` for its end of the channel."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = await asyncio.create_subprocess_exec(sys.executable, "-P", "-m", module, stdin=theirs.fileno())
    channel = await channel_over(ours, handlers)
    channel.run_in_background()
    return channel, process


async def channel_to_parent(handlers: Iterable[Handler]) -> RpcChannel:
    return await channel_over(socket.fromfd(sys.stdin.fileno(), socket.AF_UNIX, socket.SOCK_STREAM), handlers)


async def channel_over(end: socket.socket, handlers: Iterable[Handler]) -> RpcChannel:
    reader, writer = await asyncio.open_unix_connection(sock=end)
    return RpcChannel(StreamLink(reader, writer, RpcMessage), handlers)
