"""Read the `NAME=PATH` by which a user gives a LoRA adapter."""

import re
from collections.abc import Collection, Iterable, Mapping

from llm_engine.spec.errors import StartError

MAX_ADAPTERS = 1024
_NAME = re.compile(r"\w[\w.:/@+-]{0,199}", re.ASCII)


def join_adapters(given: Mapping[str, object] | Iterable[str]) -> tuple[str, ...]:
    """Return each adapter as `NAME=PATH`. Python's callers may give one such text, several, or paths by name."""
    if isinstance(given, Mapping):
        return tuple(f"{name}={path}" for name, path in given.items())
    return (given,) if isinstance(given, str) else tuple(given)


def split_adapter(text: str) -> tuple[str, str]:
    """Return the name and the path in `NAME=PATH`, or raise StartError."""
    name, _, source = (part.strip() for part in text.partition("="))
    if not (name and source):
        raise StartError(f"an adapter is given as NAME=PATH, such as sql=./sql-lora, and not as {text!r:.200}")
    return name, source


def check_name(name: str, model_names: Collection[str], kind: str = "an adapter") -> None:
    """Raise StartError unless an adapter, or another `kind`, may have this name, beside a model with these."""
    if not _NAME.fullmatch(name):
        raise StartError(
            f"{kind} cannot be named {name!r:.200}; use up to 200 letters, digits and _.:/@+-, "
            "and begin with a letter or a digit"
        )
    if name in model_names:
        raise StartError(f"{name} is the name of the model itself; give the adapter another")


def parse_adapters(given: Iterable[str], model_names: Collection[str]) -> dict[str, str]:
    """Return the path of each `NAME=PATH` by its name, or raise StartError."""
    sources: dict[str, str] = {}
    for name, source in map(split_adapter, given):
        check_name(name, model_names)
        if name in sources:
            raise StartError(f"two adapters are named {name}; give each a name of its own")
        sources[name] = source
    check_count(len(sources))
    return sources


def check_count(adapters: int) -> None:
    if adapters > MAX_ADAPTERS:
        raise StartError(f"at most {MAX_ADAPTERS:,} adapters can be served at once; remove some")
