"""A frontend's models: it finds each call's deployment, and holds a request path for those that are awake or in use."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from llm_engine.spec.errors import RequestError, StartError
from llm_engine.spec.heap import trim_heap
from router.catalog import Catalog, Deployment
from router.frontend.client_call import ClientCall
from router.frontend.image_fetcher import ImageFetcher
from router.frontend.inference import Inference
from router.frontend.router_client import RouterClient

logger = logging.getLogger("clusterctl.router")
UNLOAD_AFTER_S = 10.0
"""A sleeping model's tokenizer stays for this long after a call that did not wake the model."""


class Models:
    """A tokenizer takes tens of MiB, so that of a sleeping model is loaded only when a call needs it."""

    def __init__(self, router: RouterClient, share_cache: bool, fetcher: ImageFetcher) -> None:
        self.router, self._share_cache, self._fetcher = router, share_cache, fetcher
        self._loaded: dict[str, Inference] = {}  # by deployment, as are the next two
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._open_calls: Counter[str] = Counter()
        self._unload_timer: asyncio.TimerHandle | None = None

    async def set_catalog(self, catalog: Catalog) -> None:
        """Serve these deployments from now on. Those that are awake are loaded first, so that no call waits."""
        awake = [deployment for deployment in catalog.deployments if not deployment.is_asleep]
        await asyncio.gather(*map(self._load, awake), return_exceptions=True)  # A model's calls try again.
        self.router.set_catalog(catalog)
        for deployment in catalog.deployments:
            if inference := self._loaded.get(deployment.id):
                inference.follow(deployment)
        self._unload_unused()

    def find(self, name: str | None, call: ClientCall, began_on: tuple[str, str] | None = None) -> Deployment:
        """Bind a call to its deployment. `began_on` has the weights id and the fingerprint of a resumed answer."""
        catalog, tenant = self.router.catalog, call.caller.tenant
        deployment = catalog.find_for_resume(name, tenant, *began_on) if began_on else catalog.find(name, tenant)
        call.deployment_id, call.model = deployment.id, name or deployment.name
        return deployment

    @asynccontextmanager
    async def open(self, deployment: Deployment) -> AsyncIterator[Inference]:
        """Give a deployment's request path. It counts as in use, and so stays in the catalog, until the block ends."""
        self._open_calls[deployment.id] += 1
        try:
            await self._load(deployment)
            yield self._loaded[deployment.id]
        finally:
            self._open_calls -= Counter([deployment.id])
            if not self._unload_timer and self._unused():
                self._unload_timer = asyncio.get_running_loop().call_later(UNLOAD_AFTER_S, self._unload_unused)

    def in_use(self) -> dict[str, set[str]]:
        """Return the deployments that have open calls, each with the adapters that those have or may yet get."""
        loaded = self._loaded
        return {each: loaded[each].adapters_in_use() if each in loaded else set() for each in self._open_calls}

    def close(self) -> None:
        if self._unload_timer:
            self._unload_timer.cancel()
        while self._loaded:
            self._loaded.popitem()[1].close()

    async def _load(self, deployment: Deployment) -> None:
        """Return once the deployment is loaded, or raise RequestError. Calls that come meanwhile share the work."""
        while deployment.id not in self._loaded:
            if deployment.id not in self._loading:
                self._loading[deployment.id] = asyncio.create_task(self._build(deployment))
            await asyncio.shield(self._loading[deployment.id])

    async def _build(self, deployment: Deployment) -> None:
        try:
            inference = await asyncio.to_thread(Inference, deployment, self.router, self._share_cache, self._fetcher)
        except (StartError, OSError) as error:
            logger.error("the tokenizer of %s cannot be loaded: %s", deployment.name, error)
            message = f"the tokenizer of {deployment.name!r} cannot be loaded; see `clusterctl logs router`"
            raise RequestError("internal_error", message) from None
        finally:
            del self._loading[deployment.id]
        latest = self.router.view(deployment.id).deployment
        inference.follow(latest if latest.id == deployment.id else deployment)
        self._loaded[deployment.id] = inference

    def _unused(self) -> list[str]:
        awake = {deployment.id for deployment in self.router.catalog.deployments if not deployment.is_asleep}
        return [each for each in self._loaded if each not in awake and each not in self._open_calls]

    def _unload_unused(self) -> None:
        if self._unload_timer:
            self._unload_timer.cancel()
        self._unload_timer = None
        for deployment_id in self._unused():
            self._loaded.pop(deployment_id).close()
            trim_heap()
