"""Finished responses, kept so that a later request can follow them or refer to their items."""

from collections.abc import Sequence

import msgspec

from llm_engine.spec.errors import RequestError
from router.frontend.body_budget import BodyShare
from router.frontend.http.errors import NotFoundError
from router.frontend.http.responses.items import Item, forget_old_images
from router.frontend.http.responses.request import ResponsesRequest
from router.frontend.http.responses.shapes import Response
from router.frontend.stored_responses import Part, StoredResponses


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Return the id of an output item, from which the store can tell its response."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class _StoredOutput(msgspec.Struct):
    """A stored response, of which only the output is decoded."""

    output: list[Item]


class ResponseStore:
    """The Responses API's records, encoded into and decoded from `StoredResponses`."""

    def __init__(self, stored: StoredResponses) -> None:
        self._stored = stored

    async def put(self, tenant: str, conversation: Sequence[Item], max_images: int, response: Response) -> bool:
        """Keep a response, with the conversation that it answers and its newest images. Tell whether it was kept."""
        forget_old_images(conversation, max_images)
        whole = msgspec.json.encode([*conversation, *response.output])
        return await self._stored.put(tenant, response.id, msgspec.json.encode(response), whole)

    async def get(self, tenant: str, response_id: str) -> msgspec.Raw:
        return msgspec.Raw(await self._find(tenant, response_id, "response"))

    async def delete(self, tenant: str, response_id: str) -> None:
        if not await self._stored.delete(tenant, response_id):
            raise _not_found(response_id)

    async def conversation(self, tenant: str, body: ResponsesRequest, share: BodyShare) -> list[Item]:
        """Return all that a request asks the model to read: what came before it, and its input with no references.

        What is read from the store counts as a part of the request's body, in `share`.
        """
        items = []
        if body.previous_response_id:
            previous = await self._find(tenant, body.previous_response_id, "conversation", "previous_response_id")
            if len(previous) > share.max_bytes:
                message = f"the stored conversation is over the limit of {share.max_bytes:,} bytes; send a shorter one"
                raise RequestError("invalid_request", message, "previous_response_id")
            share.take(len(previous))
            items = msgspec.json.decode(previous, type=list[Item])
        outputs: dict[str, dict[str | None, Item]] = {}  # by response id, so that each response is decoded once
        for index, item in enumerate(body.items()):
            if item.kind == "item_reference":
                param = f"input[{index}].id"
                response_id = "resp_" + (item.id or "").partition("_")[2].rpartition("_")[0]
                if response_id not in outputs:
                    stored = await self._find(tenant, response_id, "response", param)
                    share.take(len(stored))
                    output = msgspec.json.decode(stored, type=_StoredOutput).output
                    outputs[response_id] = {each.id: each for each in output}
                # Popping it keeps a small body from standing for a huge conversation.
                if item.id not in outputs[response_id]:
                    raise RequestError("invalid_request", f"{param} names no stored item, or names one twice", param)
                item = outputs[response_id].pop(item.id)
            items.append(item)
        return items

    async def _find(self, tenant: str, response_id: str, part: Part, param: str | None = None) -> bytes:
        if (found := await self._stored.get(tenant, response_id, part)) is None:
            raise _not_found(response_id, param)
        return found


def _not_found(response_id: str, param: str | None = None) -> RequestError:
    """`param` is the field that named the response, if the URL did not."""
    message = f"the response {response_id!r:.80} was not found: this key did not store it, or it has been dropped"
    if param:
        return RequestError("invalid_request", f"{param}: {message}; send the whole conversation", param)
    return NotFoundError(message)
