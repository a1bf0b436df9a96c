"""A request's `model` names either the model itself or one of its LoRA adapters."""

from collections.abc import Iterable, Sequence

from llm_engine.spec.config import Adapter, EngineConfig
from llm_engine.spec.errors import RequestError


class ServedModels:
    """This class resolves a name once for each request, so a later change of the adapters does not reach it."""

    def __init__(self, config: EngineConfig, names: Sequence[str] = ()) -> None:
        self.names = tuple(names) or (config.name,)  # of the model itself
        self._default = config.default_adapter.id if config.default_adapter else ""
        self.set_adapters(config.adapters)

    def set_adapters(self, adapters: Iterable[Adapter]) -> None:
        self.adapters = {adapter.name: adapter for adapter in adapters}

    def adapter_id(self, name: str | None) -> str:
        """Return the id of the named adapter, or "" for the base model. A request need not name a model."""
        if not name or name in self.names:
            return self._default
        if adapter := self.adapters.get(name):
            return adapter.id
        others = ", or for one of its adapters" if self.adapters else ""
        message = f"the model {name!r:.200} is not served here; ask for {self.names[0]!r}{others}"
        raise RequestError("model_not_found", message, "model")
