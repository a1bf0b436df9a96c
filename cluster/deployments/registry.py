"""Keep the cluster's deployments: point names to them, and take the workers of those that are not in use."""

import asyncio
import difflib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import count

from cluster.deployments.service import DeploymentService
from cluster.hosts.registry import FitsWithout
from cluster.plans import LocalPlans, make_plans
from cluster.process.service import Progress
from cluster.router_host.services import FrontendService
from cluster.settings import ClusterSettings, ModelSettings
from cluster.workers.pools import PoolServices
from llm_engine.config import Adapter
from llm_engine.spec.adapters import split_adapter
from llm_engine.spec.errors import StartError
from router.catalog import Catalog
from worker_link.rpc import CallError

EVICT_AFTER_S = 1.0
"""A model gives its memory to another once it has had no request for this long."""
FORGET_AFTER_S = 60.0
"""A retired deployment stays in the catalog for this long after its last request, since a client may resume one."""


class Deployments:
    """Every deployment. Changes of the names run one at a time, under `changing`, which their caller holds."""

    def __init__(
        self, settings: ClusterSettings, services: PoolServices, frontends: Sequence[FrontendService], note: Progress
    ) -> None:
        self.all: list[DeploymentService] = []
        self.tenants = settings.tenants
        self.changing = asyncio.Lock()
        self._settings, self._services, self._frontends, self._note = settings, services, frontends, note
        self._ids = count(1)

    @property
    def current(self) -> list[DeploymentService]:
        """List the deployments that have names. The first answers a request that names none."""
        return [each for each in self.all if each.stage == "current"]

    def catalog(self) -> Catalog:
        others = [each for each in self.all if each.stage != "current"]
        return Catalog(tuple(each.record() for each in (*self.current, *others)), self.tenants)

    def find(self, name: str) -> DeploymentService:
        """Return a model's current deployment, or raise CallError. A cluster's only model needs no name."""
        names = {each_name: each for each in self.current for each_name in each.settings.names}
        if found := names.get(name) or (not name and len(self.current) == 1 and self.current[0]):
            return found
        choices = f"choose from {', '.join(each.name for each in self.current)}"
        if not name:
            raise CallError(f"the cluster serves several models, so name one with --model; {choices}")
        close = difflib.get_close_matches(name[:200], names, n=1)
        raise CallError(f"there is no model {name!r:.200}; {f'did you mean {close[0]}?' if close else choices}")

    def create(self, settings: ModelSettings, plans: LocalPlans) -> DeploymentService:
        """Add a new deployment, which has no workers yet, and which the router does not know yet."""

        def note(line: str) -> None:
            self._note(f"{settings.name}: {line}" if len(self.all) > 1 else line)

        deployment = DeploymentService(str(next(self._ids)), settings, plans, self._services, self.publish, note)
        self.all.append(deployment)
        return deployment

    async def publish(self) -> None:
        """Send the catalog. The routing process must know a deployment before any frontend uses it."""
        await self._services.router.send_catalog()
        await asyncio.gather(*(frontend.send_catalog() for frontend in self._frontends))

    async def prepare(self, models: Sequence[ModelSettings], removed: Collection[str] = ()) -> list[DeploymentService]:
        """Start and try out a deployment for each of `models`, for `switch`. If one fails, none is left."""
        replaced = {*removed, *(model.name for model in models)}
        self._check_names(replaced, (name for model in models for name in _all_names(model)))
        if not models and all(each.name in replaced for each in self.current):
            raise CallError("a cluster needs a model; add another first, or stop it with `clusterctl down`")
        prepared: list[DeploymentService] = []
        try:
            for model in models:
                self._note(f"Starting {model.engine.model} as {model.name}")
                prepared.append(await self._plan(model))
                self._check_task(prepared[-1])
                await self.publish()
                await prepared[-1].start()
                await self._services.router.try_out(prepared[-1].id)
        except Exception as error:
            await self._forget(prepared)
            self._note(f"{model.name} did not start: {error}")
            raise
        return prepared

    async def switch(
        self, deployments: Sequence[DeploymentService], removed: Collection[str] = (), first: Sequence[str] = ()
    ) -> None:
        """Point these deployments' names to them, and take those of `removed` away, all at once.

        The models that `first` names come first, in its order. Any other keeps its place, and a new one comes last.
        """
        order = list(dict.fromkeys([*first, *(each.name for each in (*self.current, *deployments))]))
        successors = {each.name: each for each in deployments}
        for each in self.current:
            if each.name in successors or each.name in removed:
                each.stage, each.previous = "retired", None
            if successor := successors.get(each.name):
                successor.previous = each
        for each in deployments:
            each.stage = "current"
        self.all.sort(key=lambda each: order.index(each.name) if each.stage == "current" else len(order))
        await self.publish()
        for each in deployments:
            self._note(f"Serving {each.config.name} as {each.name}")
        for name in removed:
            self._note(f"No longer serving {name}")
        await self.release_unused()

    async def roll_back(self, name: str) -> DeploymentService:
        current = self.find(name)
        if not (previous := current.previous):
            raise CallError(f"{current.name} has not been updated, so there is nothing to go back to")
        self._check_names([current.name], _served_names(previous))
        await previous.start()
        await self.switch([previous])
        return previous

    async def add_adapter(self, name: str, source: str, model: str) -> tuple[str, Adapter]:
        deployment = self.find(model)
        self._check_names([deployment.name], [name])
        model_names = (*deployment.settings.names, deployment.config.name)
        adapter = await deployment.adapters.add(name, source, model_names, deployment.plans.add_adapter)
        self._note(f"Serving the adapter {name}")
        return deployment.name, adapter

    async def remove_adapter(self, name: str) -> None:
        owners = (each for each in self.current if any(adapter.name == name for adapter in each.adapters.served))
        if not (owner := next(owners, None)):
            raise CallError(f"there is no adapter {name!r:.200}; `clusterctl lora list` shows them")
        await owner.adapters.remove(name)
        self._note(f"No longer serving the adapter {name}")

    async def drop_unused_adapters(self) -> None:
        for each in self.all.copy():

            async def in_use(deployment_id: str = each.id) -> set[str]:
                return (await self._in_use()).get(deployment_id, set())

            await each.adapters.drop_unused(in_use)

    async def free_room(self, host: str, fits_without: FitsWithout) -> bool:
        """Put to sleep one of the idle models that are in the way on this host. Return whether one has slept.

        Those that were used last are spared, as far as the others make room. If all would not, none sleeps.
        """
        idle_s = await self._services.router.idle_times()
        idle = [each for each in self.all if each.id in idle_s and each.pools.steady and each.pools.uses(host)]
        leaving = {each.id for each in idle}
        if not fits_without(leaving):
            return False
        for each in sorted(idle, key=lambda each: idle_s[each.id]):
            if fits_without(leaving - {each.id}):
                leaving.remove(each.id)
        if not leaving:  # Room has come meanwhile.
            return True
        for each in sorted((each for each in idle if each.id in leaving), key=lambda each: -idle_s[each.id]):
            await asyncio.sleep(max(0.0, EVICT_AFTER_S - idle_s[each.id]))
            if await each.sleep(EVICT_AFTER_S):
                self._note(f"{each.name} sleeps, since another model needs its memory")
                return True
        return False

    async def release_unused(self) -> None:
        """Take the workers of the idle deployments that are retired or have timed out, and forget the oldest."""
        kept = [each.previous for each in self.current]
        retired = [each for each in self.all if each.stage == "retired" and not (each.is_asleep and each in kept)]
        timed = [each for each in self.current if each.settings.idle_timeout_s and not each.is_asleep]
        if not (retired or timed):
            return
        in_use = await self._in_use() if retired else {}
        idle_s = await self._services.router.idle_times()
        for each in timed:
            timeout_s = each.settings.idle_timeout_s or 0.0
            if idle_s.get(each.id, 0.0) >= timeout_s and await each.sleep(timeout_s):
                self._note(f"{each.name} sleeps, after {timeout_s:g} s without a request")
        for each in retired:
            if each.stage != "retired" or each.id in in_use or each.id not in idle_s:
                continue
            if not each.is_asleep:
                await each.sleep(0.0)
            elif idle_s[each.id] >= FORGET_AFTER_S and all(other.previous is not each for other in self.all):
                await self._forget([each])

    async def _plan(self, model: ModelSettings) -> DeploymentService:
        plans = make_plans(self._settings, model, self._note)
        try:
            await plans.make(self._services.hosts)
            return self.create(model, plans)
        except BaseException:
            await plans.release()
            raise

    async def _forget(self, deployments: Collection[DeploymentService]) -> None:
        leaving = [each for each in deployments if each in self.all]
        for each in leaving:
            self.all.remove(each)
        await self.publish()
        await asyncio.gather(*(each.close() for each in leaving))

    async def _in_use(self) -> dict[str, set[str]]:
        """Return the deployments that any frontend has a call for, each with the adapters that those may use."""
        in_use: dict[str, set[str]] = defaultdict(set)
        for answer in await asyncio.gather(*(frontend.in_use() for frontend in self._frontends)):
            for deployment_id, adapter_ids in answer.items():
                in_use[deployment_id] |= adapter_ids
        return dict(in_use)

    def _check_task(self, new: DeploymentService) -> None:
        """Raise StartError if a deployment could not answer the requests of the one that it would replace."""
        for old in self.current:
            if old.name == new.name and old.config.task != new.config.task:
                raise StartError(
                    f"{old.name} is asked to {old.config.task}, which {new.config.name} does not; "
                    "add that under a name of its own"
                )

    def _check_names(self, replaced: Collection[str], new_names: Iterable[str]) -> None:
        """Raise StartError if a new name repeats another, or one of a model that stays, or of its adapters."""
        staying = (name for each in self.current if each.name not in replaced for name in _served_names(each))
        for name, uses in Counter([*staying, *new_names]).items():
            if uses > 1:
                raise StartError(f"{name} is the name of another model or adapter; give each a name of its own")


def _all_names(model: ModelSettings) -> list[str]:
    return [*model.names, *(split_adapter(each)[0] for each in model.engine.lora)]


def _served_names(deployment: DeploymentService) -> list[str]:
    return [*deployment.settings.names, *(adapter.name for adapter in deployment.adapters.served)]
