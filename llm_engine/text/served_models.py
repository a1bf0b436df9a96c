"""A request's `model` names either the model itself or one of its LoRA adapters."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from llm_engine.config import Adapter, EngineConfig
from llm_engine.spec.errors import RequestError


class ServedModels:
    """The served names. A request resolves its name once, so a later change of adapters does not reach it."""

    def __init__(self, config: EngineConfig, names: Sequence[str] = ()) -> None:
        self.names = tuple(names) or (config.name,)  # of the model itself
        self.adapters = {adapter.name: adapter for adapter in config.adapters}
        self._default = config.default_adapter.id if config.default_adapter else ""
        self._replaced_ids: dict[object, set[str]] = {}  # for each open `resolving`: ids that have since lost a name

    def set_adapters(self, adapters: Iterable[Adapter]) -> None:
        earlier, self.adapters = self.adapters, {adapter.name: adapter for adapter in adapters}
        unnamed = {adapter.id for name, adapter in earlier.items() if self.adapters.get(name) != adapter}
        for replaced_ids in self._replaced_ids.values():
            replaced_ids |= unnamed

    def adapter_id(self, name: str | None) -> str:
        """Return the id of the named adapter, or "" for the base model. A request need not name a model."""
        if not name or name in self.names:
            return self._default
        if adapter := self.adapters.get(name):
            return adapter.id
        others = ", or for one of its adapters" if self.adapters else ""
        message = f"the model {name!r:.200} is not served here; ask for {self.names[0]!r}{others}"
        raise RequestError("model_not_found", message, "model")

    @contextmanager
    def resolving(self) -> Iterator[None]:
        """Keep every id that a name resolves to within this scope among the `reachable_ids`, until the scope ends."""
        scope = object()
        self._replaced_ids[scope] = set()
        try:
            yield
        finally:
            del self._replaced_ids[scope]

    def reachable_ids(self) -> set[str]:
        """Return the ids of the adapters that a request which has yet to be submitted may have."""
        return {adapter.id for adapter in self.adapters.values()}.union(*self._replaced_ids.values())
