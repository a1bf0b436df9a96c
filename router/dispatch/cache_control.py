"""Warm, pin and clear the cluster's prefix cache."""

import asyncio
import logging
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from kv_store.connector import StoreError
from kv_store.keys import Chunk
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from router.calls import ListedPin, PrefixCall
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.kv.pins import Pin, Prefix, read_pins, write_pins
from router.dispatch.kv.tier import Tier
from router.dispatch.kv.transfer_plan import ChunkNames, KVTransferPlan
from worker_link.messages import ClearCache

logger = logging.getLogger("clusterctl.router")
PIN_CHECK_INTERVAL_S = 5.0
MAX_WARMED = 1024  # Only the prefixes that were warmed last serve every tenant.


class CacheControl:
    """The server of `clusterctl cache`. A saved pin is in force for each current deployment that has its weights."""

    def __init__(self, tiers: Sequence[Tier], pins_file: str | None, dispatchers: Mapping[str, Dispatcher]) -> None:
        """`dispatchers` is the router's own mapping, which changes."""
        self._tiers, self._dispatchers = tiers, dispatchers
        self._path = Path(pins_file) if pins_file else None
        saved = read_pins(self._path)
        self._saved, self._warmed = saved.pins, saved.warmed
        self._pinned: dict[tuple[Dispatcher, Pin], ChunkNames] = {}
        self._too_large: set[tuple[Dispatcher, Pin]] = set()

    def shared_tokens(self, request: EngineRequest) -> int:
        """Return the length of the longest pinned or warmed prefix that the prompt starts with, or 0.

        Only a whole prefix counts, so that nobody can find out its text a chunk at a time.
        """
        own = self._dispatchers[request.deployment]
        pinned = (_prefix(names.chain) for (dispatcher, _), names in self._pinned.items() if dispatcher is own)
        chain = TokenChain(request.prompt_token_ids, request.cache_salt, request.adapter, images=request.images)
        matches = (
            tokens
            for tokens, digest in (*pinned, *self._warmed)
            if tokens <= chain.length and chain.digest(tokens) == digest
        )
        return max(matches, default=0)

    async def warm(self, dispatcher: Dispatcher, call: PrefixCall) -> int:
        """Compute a prompt into the stores, for every tenant. Return how many of its tokens they then hold."""
        _require_cache(dispatcher)
        stored = await self._compute(dispatcher, call.token_ids, call.cache_salt, call.adapter)
        prefix = _prefix(_chain(_pin_of(dispatcher, call)))
        others = [other for other in self._warmed if other != prefix]
        self._save(self._saved, [*others, prefix][-MAX_WARMED:])
        return stored

    async def pin(self, dispatcher: Dispatcher, call: PrefixCall) -> int:
        """Warm a prompt's whole chunks and protect them from eviction. Return how many tokens the stores hold."""
        _require_cache(dispatcher)
        pin = _pin_of(dispatcher, call)
        if not pin.token_ids:
            grid = dispatcher.context.config.layout.hit_tokens
            raise RequestError(
                "invalid_request", f"only whole chunks of {grid} tokens can be pinned; use a longer prompt"
            )
        if not self._hold(dispatcher, pin):
            raise RequestError(
                "invalid_request",
                "pins may fill half of a store, and this one would pass that; unpin others or raise --store-size",
            )
        try:
            if pin not in self._saved:
                self._save([*self._saved, pin], self._warmed)
        finally:
            self.follow_deployments()
        return await self._compute(dispatcher, list(pin.token_ids), pin.cache_salt, pin.adapter)

    def unpin(self, dispatcher: Dispatcher, call: PrefixCall) -> int:
        """Remove a pin, and return how many tokens it covered: 0 if there was none."""
        return self.remove_pin(_pin_of(dispatcher, call).id)

    def pins(self) -> list[ListedPin]:
        in_force = {pin for _, pin in self._pinned}
        return [
            ListedPin(
                pin.id, pin.weights_id, PrefixCall([*pin.token_ids], pin.cache_salt, pin.adapter), pin in in_force
            )
            for pin in self._saved
        ]

    def remove_pin(self, pin_id: str) -> int:
        """Remove the pin with this id, as `unpin` does."""
        if not (pin := next((pin for pin in self._saved if pin.id == pin_id), None)):
            return 0
        self._save([other for other in self._saved if other != pin], self._warmed)
        self.follow_deployments()
        return len(pin.token_ids)

    async def clear(self) -> None:
        """Empty every worker's prefix cache and every tier, pins too."""
        self._save([], [])
        self._pinned.clear()
        for dispatcher in self._dispatchers.values():
            for worker in dispatcher.registry.workers.values():
                worker.send(ClearCache())
        results = await asyncio.gather(*(tier.wipe() for tier in self._tiers), return_exceptions=True)
        for tier, result in zip(self._tiers, results, strict=True):
            if isinstance(result, StoreError):
                raise RequestError("internal_error", f"the {tier.spec.kind} store was not cleared: {result}")
            if result:
                raise result

    def follow_deployments(self) -> None:
        """Put the saved pins of the served models and adapters in force, as far as they fit. Others take no room."""
        wanted = dict.fromkeys(
            (each, pin) for pin in self._saved for each in self._dispatchers.values() if _applies(pin, each)
        )
        released = [self._pinned.pop(key) for key in list(self._pinned) if key not in wanted]
        self._too_large.intersection_update(wanted)
        if released:
            shared = {chunk.key for names in self._pinned.values() for chunk in _chunks(names)}
            for tier in self._tiers:
                tier.ledger.unpin(
                    [chunk.key for names in released for chunk in _chunks(names) if chunk.key not in shared]
                )
            for dispatcher in self._dispatchers.values():
                dispatcher.context.admission.retry()
        for dispatcher, pin in [key for key in wanted if key not in self._pinned and key not in self._too_large]:
            if len(pin.token_ids) > dispatcher.context.config.max_model_len or not self._hold(dispatcher, pin):
                self._too_large.add((dispatcher, pin))
                logger.warning("a pinned prompt of %d tokens no longer fits, and is not in force", len(pin.token_ids))

    async def maintain(self) -> None:
        """Compute a pinned prompt again if the stores have lost it. Each tier renews its pins, and notices a loss."""
        while True:
            await asyncio.sleep(PIN_CHECK_INTERVAL_S)
            for (dispatcher, pin), names in list(self._pinned.items()):
                plan = self._transfer_plan(names)
                usable = dispatcher.registry.ready and not all(tier.fault for tier in self._tiers)
                if usable and (dispatcher, pin) in self._pinned and plan.stored_length() < plan.length:
                    try:
                        await self._compute(dispatcher, list(pin.token_ids), pin.cache_salt, pin.adapter)
                    except RequestError as error:
                        logger.warning("a pinned prompt could not be computed again: %s", error.message)

    async def _compute(self, dispatcher: Dispatcher, token_ids: list[int], salt: str, adapter: str) -> int:
        """Compute a prompt into the stores, under no tenant. Return how many of its tokens they then hold."""
        request_id = f"warm-{secrets.token_hex(8)}"
        request = EngineRequest(request_id, token_ids, Sampling(max_tokens=0), cache_salt=salt, adapter=adapter)
        state = await dispatcher.compute(request)
        return self._transfer_plan(state.names).stored_length()

    def _hold(self, dispatcher: Dispatcher, pin: Pin) -> bool:
        """Pin the chunks in every tier that has room, and tell whether any had."""
        names = ChunkNames(dispatcher.context.config, dispatcher.context.settings.kv_shards, _chain(pin))
        for tier in self._tiers:
            tier.tidy_soon()
            if tier.ledger.pin([tier.claim(chunk) for chunk in _chunks(names)]):
                self._pinned[dispatcher, pin] = names
        return (dispatcher, pin) in self._pinned

    def _transfer_plan(self, names: ChunkNames) -> KVTransferPlan:
        return KVTransferPlan(self._tiers, names, names.chain.length, expires_at=0)

    def _save(self, pins: list[Pin], warmed: list[Prefix]) -> None:
        if self._path:
            write_pins(self._path, pins, warmed)
        self._saved, self._warmed = pins, warmed


def _require_cache(dispatcher: Dispatcher) -> None:
    if not dispatcher.context.caching:
        raise RequestError(
            "invalid_request", "the store is not a cache here; start without --no-store-cache and --no-prefix-cache"
        )


def _applies(pin: Pin, dispatcher: Dispatcher) -> bool:
    deployment = dispatcher.deployment
    has_weights = pin.weights_id == deployment.config.weights_id
    has_adapter = not pin.adapter or pin.adapter in deployment.adapter_ids.values()
    return deployment.is_current and dispatcher.context.caching and has_weights and has_adapter


def _pin_of(dispatcher: Dispatcher, call: PrefixCall) -> Pin:
    """Return the pin of a prompt's whole chunks."""
    config = dispatcher.context.config
    length = len(call.token_ids) // config.layout.hit_tokens * config.layout.hit_tokens
    return Pin(config.weights_id, call.cache_salt, tuple(call.token_ids[:length]), call.adapter)


def _chain(pin: Pin) -> TokenChain:
    return TokenChain(pin.token_ids, pin.cache_salt, pin.adapter)


def _prefix(chain: TokenChain) -> Prefix:
    return Prefix(chain.length, chain.digest(chain.length))


def _chunks(names: ChunkNames) -> list[Chunk]:
    return names.of(names.layout.whole_rois(0, names.chain.length))
