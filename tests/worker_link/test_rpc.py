"""A call arrives as its record, and ends with its typed result, its error or the channel's end."""

import asyncio
import socket
from typing import NamedTuple

import pytest

from cluster.process.children import channel_over
from llm_engine.spec.errors import RequestError
from worker_link.rpc import CallError, ChannelClosedError, RpcCall


class Quotient(NamedTuple):
    whole: int
    rest: bytes


class Divide(RpcCall[Quotient], frozen=True):
    dividend: int
    divisor: int


class Hang(RpcCall[None], frozen=True): ...


class Refuse(RpcCall[None], frozen=True): ...


class GetUnsendable(RpcCall[None], frozen=True): ...


def refuse(_):
    raise RequestError("invalid_request", "use a longer prompt")


def test_every_call_ends_with_its_result_its_error_or_the_channels_end():
    handlers = [
        Divide.handled_by(lambda call: Quotient(call.dividend // call.divisor, bytes([call.dividend % call.divisor]))),
        Hang.handled_by(lambda _: asyncio.Event().wait()),
        Refuse.handled_by(refuse),
        GetUnsendable.handled_by(lambda _: asyncio.sleep(0, object())),
    ]

    async def scenario():
        ours, theirs = socket.socketpair()
        caller, callee = await channel_over(ours, []), await channel_over(theirs, handlers)
        caller.run_in_background()
        callee.run_in_background()
        hanging = asyncio.create_task(caller.call(Hang()))
        first, second = await asyncio.gather(caller.call(Divide(6, 3)), caller.call(Divide(7, 4)))
        assert (first.whole, second) == (2, Quotient(1, b"\3"))
        for call, message, code in (
            (Divide(1, 0), "by zero", None),
            (Divide(1, "2"), "Expected `int`", None),
            (GetUnsendable(), "unsupported", None),
            (Refuse(), "^use a longer prompt$", "invalid_request"),
        ):
            with pytest.raises(CallError, match=message) as raised:
                await caller.call(call)
            assert raised.value.code == code
        callee.close()
        for call in (hanging, caller.call(Divide(1, 1))):
            with pytest.raises(ChannelClosedError):
                await call

    asyncio.run(scenario())
