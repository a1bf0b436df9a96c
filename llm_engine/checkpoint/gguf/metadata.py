"""A GGUF file's settings, each checked where it is used."""

from dataclasses import dataclass
from reprlib import repr as short_repr
from typing import Annotated, Any

import msgspec

from llm_engine.spec.errors import StartError

Count = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
Size = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

_REQUIRED: Any = object()


@dataclass(frozen=True)
class Metadata:
    """The settings of the file `name` whose keys begin with `prefix`."""

    name: str
    values: dict[str, Any]
    prefix: str = ""

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """Return a setting, which must be of the type `kind`. Without a default, the file must have it."""
        key = self.prefix + key
        if key not in self.values:
            if default is _REQUIRED:
                raise self.damaged(f"it has no setting {key}")
            return default
        try:
            return msgspec.convert(self.values[key], kind)
        except msgspec.ValidationError as error:
            raise self.damaged(f"its {key} cannot be {short_repr(self.values[key])}") from error

    def has(self, key: str) -> bool:
        return self.prefix + key in self.values

    def integer(self, key: str, minimum: int, maximum: int | None = None, default: int = _REQUIRED) -> int:
        """Return a setting that must lie within these bounds."""
        return self.get(key, Annotated[int, msgspec.Meta(ge=minimum, le=maximum)], default)

    def under(self, prefix: str) -> "Metadata":
        """Return the settings whose keys go on with `prefix` and a dot."""
        return Metadata(self.name, self.values, f"{self.prefix}{prefix}.")

    def damaged(self, problem: str) -> StartError:
        """Return the error for a file that contradicts itself."""
        return StartError(f"{self.name} is damaged: {problem}; download or convert it again")

    def unsupported(self, feature: str, remedy: str = "use the model's safetensors checkpoint") -> StartError:
        """Return the error for a valid file that cannot be run."""
        return StartError(f"{self.name} has {feature}, which is not supported in GGUF files; {remedy}")
