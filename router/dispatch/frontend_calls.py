"""Put an operator's call to every frontend, since each knows only its own requests."""

import asyncio
from collections.abc import Sequence

from router.calls import CancelRequests, ListRequests
from router.stats.requests import Cancelled, RequestList, merge_lists
from worker_link.rpc import ChannelClosedError, Result, RpcCall, RpcChannel

ANSWER_WAIT_S = 2.0


async def list_requests(frontends: Sequence[RpcChannel], call: ListRequests) -> RequestList:
    lists, num_silent = await _ask_all(frontends, call)
    return merge_lists(lists, call.query, num_silent)


async def cancel_requests(frontends: Sequence[RpcChannel], call: CancelRequests) -> Cancelled:
    answers, num_silent = await _ask_all(frontends, call)
    return Cancelled([request_id for each in answers for request_id in each.ids], num_silent)


async def _ask_all(frontends: Sequence[RpcChannel], call: RpcCall[Result]) -> tuple[list[Result], int]:
    """Return the answers, and how many frontends gave none in time. One that has died has no requests."""
    answers: list[Result] = []

    async def is_silent(frontend: RpcChannel) -> bool:
        try:
            answers.append(await asyncio.wait_for(frontend.call(call), ANSWER_WAIT_S))
        except ChannelClosedError:
            pass
        except TimeoutError:
            return True
        return False

    return answers, sum(await asyncio.gather(*map(is_silent, frontends)))
