"""The deployments that a cluster has, and the tenants that may use them.

The supervisor sends the whole catalog to the routing process and to each frontend, at their start and at every change.
"""

from dataclasses import dataclass, field
from functools import cached_property

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.weights_id import system_fingerprint, weights_id
from router.settings import ChatSettings, DispatchSettings, TenantSettings

NAMES_SHOWN = 8


@dataclass(frozen=True)
class Deployment:
    """One set of weights, with its text processing, its pools and its queue. A request keeps its deployment."""

    id: str
    names: tuple[str, ...]
    config: EngineConfig  # with the adapters that are served now
    dispatch: DispatchSettings = field(default_factory=DispatchSettings)
    chat: ChatSettings = field(default_factory=ChatSettings)
    is_current: bool = True  # Its names point to it. If not, it serves only the requests that began on it.
    is_asleep: bool = False  # It has no workers until a request wakes it.
    unnamed_adapter_ids: tuple[str, ...] = ()  # Its workers keep these too, for the requests that still use them.

    @property
    def name(self) -> str:
        """The name by which status, metrics and logs know the model."""
        return self.names[0]

    @cached_property
    def adapter_ids(self) -> dict[str, str]:
        """The adapter that each of its names stands for, which for the model's own is usually "", or none."""
        own_id = self.config.default_adapter.id if self.config.default_adapter else ""
        return dict.fromkeys(self.names, own_id) | {adapter.name: adapter.id for adapter in self.config.adapters}


@dataclass(frozen=True)
class Catalog:
    """The first deployment is current, and answers a request that names no model."""

    deployments: tuple[Deployment, ...]
    tenants: dict[str, TenantSettings] = field(default_factory=dict)  # by the names in the key file

    @property
    def current(self) -> list[Deployment]:
        return [deployment for deployment in self.deployments if deployment.is_current]

    def tenant(self, name: str) -> TenantSettings:
        return self.tenants.get(name) or TenantSettings()

    def usable(self, tenant: str) -> dict[str, Deployment]:
        """Return the current deployment of each name that a tenant may ask for, adapters too."""
        names = ((name, deployment) for deployment in self.current for name in deployment.adapter_ids)
        return {name: deployment for name, deployment in names if self._allows(tenant, deployment, name)}

    def find(self, name: str | None, tenant: str = "") -> Deployment:
        """Return the deployment that a new request gets, or raise RequestError."""
        named = self._named(name, self.current)
        if found := next((each for each in named if self._allows(tenant, each, name)), None):
            return found
        usable = list(self.usable(tenant))
        choices = ", ".join(map(repr, usable[:NAMES_SHOWN])) + (
            ", or another of /v1/models" if usable[NAMES_SHOWN:] else ""
        )
        remedy = f"ask for {choices}" if usable else "its tenant's `models` lists none that is served"
        if named:
            message = f"this key may not use the model {name or named[0].name!r}; {remedy}"
            raise RequestError("permission_denied", message, "model")
        raise RequestError("model_not_found", f"the model {name!r:.200} is not served here; {remedy}", "model")

    def find_for_resume(self, name: str | None, tenant: str, weights: str, fingerprint: str) -> Deployment:
        """Return the deployment that has the weights on which an answer began, or else that of a new request.

        If several have them, the one with the same arithmetic goes first.
        """

        def adapter_id(deployment: Deployment) -> str:
            return deployment.adapter_ids[name or deployment.name]

        allowed = (each for each in self._named(name, list(self.deployments)) if self._allows(tenant, each, name))
        same_weights = [each for each in allowed if weights_id(each.config, adapter_id(each)) == weights]
        same_bits = [each for each in same_weights if system_fingerprint(each.config, adapter_id(each)) == fingerprint]
        return (same_bits or same_weights or [self.find(name, tenant)])[0]

    def _named(self, name: str | None, deployments: list[Deployment]) -> list[Deployment]:
        return [each for each in deployments if name in each.adapter_ids] if name else deployments

    def _allows(self, tenant: str, deployment: Deployment, name: str | None) -> bool:
        """A right to a model covers its adapters, and a right to an adapter covers that alone."""
        rights = self.tenant(tenant).models
        return rights is None or name in rights or any(own in rights for own in deployment.names)
