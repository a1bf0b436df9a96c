"""Check `tenants`, as the config file or an argument of `Cluster` gives it."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta

from clusterctl.errors import UsageError
from llm_engine.text.limits import MAX_PRIORITY

_Limit = Annotated[int, Meta(ge=1, le=2**53)]
_FIELDS: dict[str, tuple[Any, str]] = {  # the type of each field, and the same in words
    "weight": (Annotated[float, Meta(ge=0.001, le=1000)], "a number from 0.001 to 1000, such as 0.5"),
    "max-concurrency": (_Limit, "a whole number above 0, such as 64, or leave it out for no limit"),
    "tokens-per-minute": (_Limit, "a whole number above 0, such as 200000, or leave it out for no limit"),
    "min-priority": (
        Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)],
        f"a whole number from {-MAX_PRIORITY} to {MAX_PRIORITY}; a lower priority goes first",
    ),
    "models": (tuple[Annotated[str, Meta(min_length=1)], ...], "a list of names, such as [chat]"),
}


def read_tenants(given: object, file: object = None) -> dict[str, dict[str, Any]]:
    """Return each tenant's settings, or raise UsageError. `given` is a mapping, or a YAML node of `file`."""
    tenants = {}
    for name, fields, place in _entries(given, "tenants", "{nightly: {weight: 0.5}}", file):
        if name in tenants:
            raise UsageError(f"{place}tenants has {name!r} twice; keep one")
        tenants[name] = _read_tenant(fields, f"the tenant {name!r}", file)
    return tenants


def _read_tenant(given: object, tenant: str, file: object) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value, place in _entries(given, tenant, "{weight: 0.5, max-concurrency: 64}", file):
        name = key.replace("_", "-")
        if name not in _FIELDS:
            raise UsageError(f"{place}{tenant} has no field {key!r}; {_remedy(name)}")
        if name in values:
            raise UsageError(f"{place}{tenant} has {key} twice; keep one")
        label = f"{place}{key} of {tenant}"
        if name == "models":  # It is not taken as left out when it is empty, since that would allow every model.
            values[name] = _names(value, label)
        else:
            values[name] = None if _is_null(value) else _number(value, name, label)
    return {name.replace("-", "_"): value for name, value in values.items() if value is not None}


def _entries(given: object, label: str, example: str, file: object) -> Iterator[tuple[str, object, str]]:
    """Yield each key of a mapping, its value, and its place as the start of a message."""
    if isinstance(given, Mapping):
        yield from ((str(key), value, "") for key, value in given.items())
    elif isinstance(given, yaml.MappingNode) and all(isinstance(key, yaml.ScalarNode) for key, _ in given.value):
        yield from ((key.value, value, _place(key, file)) for key, value in given.value)
    elif not _is_null(given):
        raise UsageError(f"{_place(given, file)}{label} must be a mapping, such as {example}")


def _number(value: object, name: str, label: str) -> object:
    kind, wanted = _FIELDS[name]
    if isinstance(value, yaml.ScalarNode):
        value = value.value
    parse = float if name == "weight" else int  # Some write 200.000 for 200,000, so a count takes no point.
    try:
        return msgspec.convert(parse(value) if isinstance(value, str) else value, kind, strict=False)
    except (ValueError, msgspec.ValidationError):
        shown = "a list or a mapping" if isinstance(value, yaml.Node) else repr(value)
        raise UsageError(f"{label} cannot be {shown}: give {wanted}") from None


def _names(value: object, label: str) -> object:
    kind, wanted = _FIELDS["models"]
    items = value.value if isinstance(value, yaml.SequenceNode) else value
    if isinstance(items, str | yaml.ScalarNode) and not _is_null(items):
        items = [items]
    if isinstance(items, list):
        items = [item.value if isinstance(item, yaml.ScalarNode) else item for item in items]
    try:
        return msgspec.convert(items, kind)
    except msgspec.ValidationError:
        raise UsageError(f"{label} must be {wanted}; leave it out to allow every model") from None


def _remedy(name: str) -> str:
    if name.isdigit():  # Between braces, `200,000` is the value 200 and then the key 000.
        return "write numbers without commas, as in 200000 or 0.5"
    if ":" in name:
        return "put a space after the colon"
    close = difflib.get_close_matches(name.lower(), _FIELDS, n=1, cutoff=0.7)
    return f"did you mean {close[0]}?" if close else f"its fields are {', '.join(_FIELDS)}"


def _place(value: object, file: object) -> str:
    return f"{file}, line {value.start_mark.line + 1}: " if isinstance(value, yaml.Node) else ""


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, yaml.Node) and value.tag.endswith(":null"))
