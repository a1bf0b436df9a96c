"""Warm, pin and clear the cluster's prefix cache."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from pathlib import Path

from kv_store.connector import StoreError
from kv_store.keys import Chunk
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from router.calls import ListedPin, PrefixCall
from router.dispatch.kv.pins import Pin, Prefix, read_pins, write_pins
from router.dispatch.kv.transfer_plan import ChunkNames, KVTransferPlan
from router.dispatch.state import ConnectedFrontend, DispatchContext, RequestState
from router.messages import RequestFailed, Submit, ToFrontend
from router.stats.status import CacheStats
from worker_link.messages import ClearCache

logger = logging.getLogger("clusterctl.router")
PIN_CHECK_INTERVAL_S = 5.0
MAX_WARMED = 1024  # Only the prefixes that were warmed last serve every tenant.


class CacheControl:
    """The server of `clusterctl cache`. It warms a prompt by launching a request for no tokens."""

    def __init__(self, context: DispatchContext, launch: Callable[[Submit, ConnectedFrontend], RequestState]) -> None:
        self._context, self._launch = context, launch
        self._grid = context.config.layout.hit_tokens
        self._path = Path(context.settings.pins_file) if context.settings.pins_file else None
        saved = read_pins(self._path)
        self._saved, self._warmed = saved.pins, saved.warmed
        self._pinned: dict[Pin, ChunkNames] = {}
        self._adapter_ids = {"", *(adapter.id for adapter in context.config.all_adapters)}  # "" is the model itself.

    def shared_tokens(self, request: EngineRequest) -> int:
        """Return the length of the longest pinned or warmed prefix that the prompt starts with, or 0.

        Only a whole prefix counts, so that nobody can find out its text a chunk at a time.
        """
        pinned = (_prefix(names.chain) for names in self._pinned.values())
        chain = TokenChain(request.prompt_token_ids, request.cache_salt, request.adapter)
        matches = (
            tokens
            for tokens, digest in (*pinned, *self._warmed)
            if tokens <= chain.length and chain.digest(tokens) == digest
        )
        return max(matches, default=0)

    def stats(self) -> CacheStats:
        counters, hits_by_tier = self._context.totals.counters, self._context.totals.meters.hit_tokens
        stores = [tier.status(hits_by_tier[tier.index], counters.prompt_tokens) for tier in self._context.tiers]
        hits, rate = counters.cached_tokens, counters.cached_tokens / max(1, counters.prompt_tokens)
        return CacheStats(counters.prompt_tokens, hits, rate, hits - sum(store.hit_tokens for store in stores), stores)

    async def warm(self, token_ids: list[int], salt: str, adapter: str = "") -> int:
        """Compute a prompt into the stores, for every tenant. Return how many of its tokens they then hold."""
        self._require_cache()
        stored = await self._compute(token_ids, salt, adapter)
        prefix = _prefix(TokenChain(self._whole_chunks(token_ids), salt, adapter))
        others = [other for other in self._warmed if other != prefix]
        self._save(self._saved, [*others, prefix][-MAX_WARMED:])
        return stored

    async def pin(self, token_ids: list[int], salt: str, adapter: str = "") -> int:
        """Warm a prompt's whole chunks and protect them from eviction. Return how many tokens the stores hold."""
        self._require_cache()
        pin = self._pin_of(token_ids, salt, adapter)
        if not pin.token_ids:
            raise RequestError(
                "invalid_request", f"only whole chunks of {self._grid} tokens can be pinned; use a longer prompt"
            )
        if not self._hold(pin):
            raise RequestError(
                "invalid_request",
                "pins may fill half of a store, and this one would pass that; unpin others or raise --store-size",
            )
        if pin not in self._saved:
            try:
                self._save([*self._saved, pin], self._warmed)
            except RequestError:
                self._release(pin)
                raise
        return await self._compute(list(pin.token_ids), salt, adapter)

    def unpin(self, token_ids: list[int], salt: str, adapter: str = "") -> int:
        """Remove a pin, and return how many tokens it covered: 0 if there was none."""
        return self.remove_pin(self._pin_of(token_ids, salt, adapter).id)

    def pins(self) -> list[ListedPin]:
        return [
            ListedPin(
                pin.id, pin.weights_id, PrefixCall([*pin.token_ids], pin.cache_salt, pin.adapter), pin in self._pinned
            )
            for pin in self._saved
        ]

    def remove_pin(self, pin_id: str) -> int:
        """Remove the pin with this id, as `unpin` does."""
        if not (pin := next((pin for pin in self._saved if pin.id == pin_id), None)):
            return 0
        self._save([other for other in self._saved if other != pin], self._warmed)
        self._release(pin)
        return len(pin.token_ids)

    def _release(self, pin: Pin) -> None:
        if names := self._pinned.pop(pin, None):
            shared = {chunk.key for other in self._pinned.values() for chunk in _chunks(other)}
            for tier in self._context.tiers:
                tier.ledger.unpin([chunk.key for chunk in _chunks(names) if chunk.key not in shared])
            self._context.admission.retry()

    async def clear(self) -> None:
        """Empty every worker's prefix cache and every tier, pins too."""
        self._save([], [])
        self._pinned.clear()
        for worker in self._context.registry.workers.values():
            worker.send(ClearCache())
        results = await asyncio.gather(*(tier.wipe() for tier in self._context.tiers), return_exceptions=True)
        for tier, result in zip(self._context.tiers, results, strict=True):
            if isinstance(result, StoreError):
                raise RequestError("internal_error", f"the {tier.spec.kind} store was not cleared: {result}")
            if result:
                raise result

    def restore_pins(self) -> None:
        """Put the saved pins of this model and of its served adapters in force, as far as they fit."""
        self._restore([pin for pin in self._saved if pin.adapter in self._adapter_ids])

    def set_adapters(self, adapter_ids: list[str]) -> None:
        """Follow a change of the served adapters. The pin of any other stays saved, but takes no room."""
        earlier, self._adapter_ids = self._adapter_ids, {"", *adapter_ids}
        for pin in [pin for pin in self._pinned if pin.adapter not in self._adapter_ids]:
            self._release(pin)
        added = self._adapter_ids - earlier
        self._restore([pin for pin in self._saved if pin.adapter in added])

    def _restore(self, pins: list[Pin]) -> None:
        config = self._context.config
        for pin in pins if self._context.caching else []:
            if pin.weights_id == config.weights_id and (
                len(pin.token_ids) > config.max_model_len or not self._hold(pin)
            ):
                logger.warning("a pinned prompt of %d tokens no longer fits, and is not in force", len(pin.token_ids))

    async def maintain(self) -> None:
        """Compute a pinned prompt again if the stores have lost it. Each tier renews its pins, and notices a loss."""
        while True:
            await asyncio.sleep(PIN_CHECK_INTERVAL_S)
            for pin, names in list(self._pinned.items()):
                plan = self._transfer_plan(names)
                usable = self._context.registry.ready and not all(tier.fault for tier in self._context.tiers)
                if usable and pin in self._pinned and plan.stored_length() < plan.length:
                    try:
                        await self._compute(list(pin.token_ids), pin.cache_salt, pin.adapter)
                    except RequestError as error:
                        logger.warning("a pinned prompt could not be computed again: %s", error.message)

    async def _compute(self, token_ids: list[int], salt: str, adapter: str) -> int:
        """Compute a prompt into the stores, under no tenant. Return how many of its tokens they then hold."""
        request_id = f"warm-{secrets.token_hex(8)}"
        request = EngineRequest(request_id, token_ids, Sampling(max_tokens=0), cache_salt=salt, adapter=adapter)
        received: list[ToFrontend] = []
        state = self._launch(Submit(0, request, [[]], []), ConnectedFrontend(received.append))
        self._context.totals.counters.requests += 1
        await state.ended.wait()
        if received and isinstance(failed := received[-1], RequestFailed):
            raise RequestError(failed.code, failed.message)
        return self._transfer_plan(state.names).stored_length()

    def _hold(self, pin: Pin) -> bool:
        """Pin the chunks in every tier that has room, and tell whether any had."""
        context = self._context
        chain = TokenChain(pin.token_ids, pin.cache_salt, pin.adapter)
        names = ChunkNames(context.config, context.settings.kv_shards, chain)

        for tier in context.tiers:
            tier.tidy_soon()
            if tier.ledger.pin([tier.claim(chunk) for chunk in _chunks(names)]):
                self._pinned[pin] = names
        return pin in self._pinned

    def _pin_of(self, token_ids: list[int], salt: str, adapter: str) -> Pin:
        return Pin(self._context.config.weights_id, salt, tuple(self._whole_chunks(token_ids)), adapter)

    def _whole_chunks(self, token_ids: list[int]) -> list[int]:
        return token_ids[: len(token_ids) // self._grid * self._grid]

    def _transfer_plan(self, names: ChunkNames) -> KVTransferPlan:
        return KVTransferPlan(self._context.tiers, names, names.chain.length, expires_at=0)

    def _save(self, pins: list[Pin], warmed: list[Prefix]) -> None:
        if self._path:
            write_pins(self._path, pins, warmed)
        self._saved, self._warmed = pins, warmed

    def _require_cache(self) -> None:
        if not self._context.caching:
            raise RequestError(
                "invalid_request", "the store is not a cache here; start without --no-store-cache and --no-prefix-cache"
            )


def _prefix(chain: TokenChain) -> Prefix:
    return Prefix(chain.length, chain.digest(chain.length))


def _chunks(names: ChunkNames) -> list[Chunk]:
    return names.of(names.layout.whole_rois(0, names.chain.length))
