"""The supervisor keeps the stored responses, so that any front finds them, whichever processes have been replaced.

The RPC carries bytes as base64.
"""

from base64 import b64decode

from cluster.process.rpc import MESSAGE_BYTES, Handlers, RpcChannel
from router.stored_responses import Part, ResponsesInMemory


def response_handlers() -> Handlers:
    """Return the supervisor's end."""
    stored = ResponsesInMemory()

    async def put_response(caller: str, response_id: str, response: str, conversation: str) -> None:
        await stored.put(b64decode(caller), response_id, b64decode(response), b64decode(conversation))

    async def get_response(caller: str, response_id: str, part: Part) -> bytes | None:
        return await stored.get(b64decode(caller), response_id, part)

    async def delete_response(caller: str, response_id: str) -> bool:
        return await stored.delete(b64decode(caller), response_id)

    return {call.__name__: call for call in (put_response, get_response, delete_response)}


class SupervisorResponses:
    """This class is a front's end."""

    def __init__(self, supervisor: RpcChannel) -> None:
        self._supervisor = supervisor

    async def put(self, caller: bytes, response_id: str, response: bytes, conversation: bytes) -> None:
        if len(response) + len(conversation) <= MESSAGE_BYTES // 2:  # A larger one counts as dropped at once.
            await self._supervisor.call("put_response", caller, response_id, response, conversation)

    async def get(self, caller: bytes, response_id: str, part: Part) -> bytes | None:
        found = await self._supervisor.call("get_response", caller, response_id, part)
        return found and b64decode(found)

    async def delete(self, caller: bytes, response_id: str) -> bool:
        return await self._supervisor.call("delete_response", caller, response_id)
