"""Check one option's value, as a flag, the config file or an argument of `Cluster` gives it."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec.structs import fields

from clusterctl.errors import UsageError
from clusterctl.launch.options import FLAGS, MODEL_FIELDS, UpOptions, choices
from clusterctl.launch.other_servers import UP, our_flag
from llm_engine.checkpoint.source.local import means_path
from llm_engine.config import SPECULATION_MODES
from llm_engine.spec.adapters import split_adapter
from llm_engine.spec.errors import StartError

FIELDS = {field.name: field for field in fields(UpOptions)}
SWITCHES = {name for name, field in FIELDS.items() if isinstance(field.default, bool)}
TIMES = {field.name: rule for field in FLAGS if (rule := get_args(field.type)[-1].extra.get("time"))}
FILE_OPTIONS = ("chat_template", "api_key_file", "admin_key_file", "tls_cert", "tls_key")
MAX_MODELS = 256


def checked_model_flags(flags: Mapping[str, Any], folder: Path, place: str = "") -> dict[str, Any]:
    """Return one model's checked values by field name, or raise UsageError."""
    values = {}
    for key, value in flags.items():
        name = known_name(str(key).replace("-", "_"), place)
        check_model_field(name, place)
        values[name] = checked_value(name, value, folder, place + as_flag(name))
    return values


def check_model_field(name: str, place: str) -> None:
    if name not in MODEL_FIELDS:
        raise UsageError(f"{place}{name.replace('_', '-')} is for the whole cluster, and one model cannot set it")


def check_model_count(count: int, label: str) -> None:
    if not 0 < count <= MAX_MODELS:
        raise UsageError(f"{label} must list from 1 to {MAX_MODELS} models, and not {count:,}")


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def located_adapter(given: str, folder: Path) -> tuple[str, str]:
    """Return the name and the source in `NAME=PATH`, with a local path made absolute. Raise UsageError."""
    try:
        name, source = split_adapter(given)
    except StartError as error:
        raise UsageError(str(error)) from None
    return name, absolute_if_local(source, folder)


def absolute_if_local(name: str, folder: Path) -> str:
    """Return a path made absolute, or a hub id as it is."""
    path = os.path.abspath(folder / os.path.expanduser(name))
    return path if os.path.exists(path) or means_path(name, folder) else name


def known_name(name: str, place: str) -> str:
    """Return the name if it is a field's, or raise UsageError with the field that may be meant."""
    if name in FIELDS:
        return name
    if ours := our_flag(name, UP):
        key = ours.removeprefix("--").replace("-", "_")
        remedy = f"its counterpart here is {f'{key[3:]}, set to false' if key.startswith('no_') else key}"
    elif close := difflib.get_close_matches(name.lower(), [*FIELDS, "models"], n=1, cutoff=0.7):
        remedy = f"did you mean {close[0]}?"
    else:
        remedy = "`clusterctl up --help` lists them"
    raise UsageError(f"{place}there is no option {name!r}; {remedy}")


def checked_value(name: str, value: object, folder: Path, label: str) -> Any:
    """Return the value in its field's type. A path is made absolute, since the cluster runs in another folder."""
    if name in TIMES and not (value is None and FIELDS[name].default is None):
        try:
            return TIMES[name].read(value)
        except ValueError as error:
            raise UsageError(f"{label} cannot be {value!r}: {error}") from None
    if name == "model" and isinstance(value, list | tuple):
        raise UsageError(f"{label} takes one model here; give each its own entry")
    if isinstance(value, os.PathLike) or (name in ("store_size", "memory") and isinstance(value, int)):
        value = str(value)
    if name == "lora" and isinstance(value, Mapping):
        value = [f"{key}={path}" for key, path in value.items()]
    if isinstance(FIELDS[name].default, tuple) and isinstance(value, str):
        value = [value]
    try:
        checked = msgspec.convert(value, FIELDS[name].type, strict=False)
        msgspec.json.encode(checked)
    except (msgspec.ValidationError, UnicodeError) as error:
        shown = "" if name == "store" else f" cannot be {value!r}"  # a store's URL may hold a password
        words = choices(FIELDS[name].type)
        remedy = f"choose from {', '.join(words)}" if words else str(error).replace(" | null", "").lower()
        raise UsageError(f"{label}{shown}: {remedy}") from None
    if checked and (name == "tokenizer" or (name == "speculate" and checked not in SPECULATION_MODES)):
        checked = absolute_if_local(checked, folder)
    if name == "lora":
        checked = tuple("=".join(located_adapter(each, folder)) for each in checked)
    if checked and name in FILE_OPTIONS:
        checked = os.path.abspath(folder / os.path.expanduser(checked))
        if not (os.path.isfile(checked) and os.access(checked, os.R_OK)):
            raise UsageError(f"{label}: there is no readable file {checked}")
    return checked


def checked_models(value: object, label: str) -> tuple[str, ...]:
    """Return the one or several values of `model`."""
    given = value if isinstance(value, list | tuple) else [value]
    check_model_count(len(given), label)
    return tuple(checked_value("model", each, Path(), label) for each in given)
