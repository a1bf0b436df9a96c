"""Turn flags, a config file and the environment into one checked launch spec for the cluster's processes."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from clusterctl.errors import UsageError
from clusterctl.launch.config_file import read_config
from clusterctl.launch.options import UpOptions
from clusterctl.launch.spec import SECRET_VARIABLES, LaunchSpec, OptionSources, Secrets
from clusterctl.launch.tenants import read_tenants
from clusterctl.launch.values import (
    absolute_if_local,
    as_flag,
    check_model_count,
    checked_model_flags,
    checked_models,
    checked_value,
    known_name,
)
from llm_engine.config import DEFAULT_MODEL
from llm_engine.spec.adapters import parse_adapters, split_adapter
from llm_engine.spec.errors import StartError

_NAMED_MODEL = re.compile(r"(\w[\w.-]*)=(.+)", re.ASCII)


def make_launch_spec(flags: Mapping[str, Any], config_file: str | Path | None = None) -> LaunchSpec:
    """Check and merge the options, or raise UsageError. `flags` are by field name, and win over the file."""
    path = str(Path(config_file).expanduser().absolute()) if config_file else None
    sources = OptionSources(_checked_flags(flags, Path.cwd()), path, str(Path.cwd()))
    secrets = Secrets(*(os.environ.get(name) or None for name in SECRET_VARIABLES))
    return LaunchSpec(*read_options(sources), secrets, sources)


def read_options(sources: OptionSources) -> tuple[UpOptions, tuple[UpOptions, ...]]:
    """Return the options of the cluster, and those of each model. Raise UsageError."""
    path = Path(sources.config_file) if sources.config_file else None
    flags = _checked_flags(sources.flags, Path(sources.folder))
    in_file = read_config(path) if path else {}
    names_models = path is None or bool(flags.keys() & {"model", "models"})
    folder = path.parent if path and not names_models else Path(sources.folder)
    entries = _model_entries(flags if names_models else in_file, folder)
    in_file, flags = ({name: each[name] for name in each.keys() - {"model", "models"}} for each in (in_file, flags))
    options = _merged(UpOptions(), in_file, flags)
    if bool(options.tls_cert) != bool(options.tls_key):
        raise UsageError("--tls-cert and --tls-key go together; give both")
    models = []
    for entry in entries:
        try:
            models.append(model_options(UpOptions(), folder, in_file, entry, flags))
        except UsageError as error:
            raise UsageError(f"{entry['model']}: {error}" if len(entries) > 1 else str(error)) from None
    _check_names(models)
    return models[0] if entries == [{"model": entries[0]["model"]}] else options, tuple(models)


def model_options(defaults: UpOptions, folder: Path, *layers: Mapping[str, Any]) -> UpOptions:
    """Return a model's options, or raise UsageError. Each layer of checked values wins over those before it."""
    options = _with_model_found(_merged(defaults, *layers), folder)
    if options.disaggregate == "always" and not options.prefill:
        raise UsageError("--disaggregate always needs a prefill worker; raise --prefill")
    if not options.prefill and options.prefill_tp != options.decode_tp:
        raise UsageError("with --prefill 0 there is only one degree of tensor parallelism; give just --tp")
    _check_adapters(options)
    _check_autoscaling(options)
    _check_nodes(options)
    return options


def _checked_flags(flags: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in flags.items():
        if name == "models":
            values[name] = _checked_entries(value, folder)
        elif name == "model":
            values[name] = checked_models(value, "--model")
        elif name == "tenants":
            values[name] = read_tenants(value)
        else:
            values[name] = checked_value(known_name(name, ""), value, folder, as_flag(name))
    return values


def _checked_entries(given: object, folder: Path) -> list[dict[str, Any]]:
    """Check `models`, as an argument of `Cluster` gives it."""
    if not isinstance(given, list | tuple):
        raise UsageError('models must be a list, such as [{"served_model_name": "chat", "model": "ORG/NAME"}]')
    check_model_count(len(given), "models")
    entries = (each if isinstance(each, Mapping) else {"model": each} for each in given)
    return [checked_model_flags(entry, folder, f"models[{index}]: ") for index, entry in enumerate(entries)]


def _model_entries(values: Mapping[str, Any], folder: Path) -> list[dict[str, Any]]:
    """Return each model's own values. Beside `models`, one `model` is the default of the entries that have none."""
    listed = [_split_name(each, folder) for each in values.get("model", ())]
    if "models" not in values:
        return listed or [{"model": DEFAULT_MODEL}]
    lacking = [number for number, entry in enumerate(values["models"], 1) if "model" not in entry]
    if len(listed) > 1 or (listed and not lacking):
        raise UsageError("both model and models name what to serve; move it into the list of models")
    if lacking and not listed:
        raise UsageError(f"entry {lacking[0]} of models has no model; give its hub id or its folder")
    return [
        _split_name(entry["model"], folder) if entry.keys() == {"model"} else (listed[0] if listed else {}) | entry
        for entry in values["models"]
    ]


def _split_name(given: str, folder: Path) -> dict[str, Any]:
    """Return the values that `MODEL` or `NAME=MODEL` stands for."""
    if (named := _NAMED_MODEL.fullmatch(given)) and not os.path.exists(folder / given):
        return {"served_model_name": (named[1],), "model": named[2]}
    return {"model": given}


def _merged(defaults: UpOptions, *layers: Mapping[str, Any]) -> UpOptions:
    """In each layer, `tp` stands for the degree of each pool that is not given one beside it."""
    values: dict[str, Any] = {}
    for layer in layers:
        values |= {"prefill_tp": layer["tp"], "decode_tp": layer["tp"]} if "tp" in layer else {}
        values |= layer
    options = replace(defaults, **values)
    if not options.prefill and "prefill_tp" not in values:  # An empty pool must not shape the KV or the memory.
        return replace(options, prefill_tp=options.decode_tp)
    return options


def _check_names(models: Sequence[UpOptions]) -> None:
    names = Counter(name for each in models for name in (*each.names, *(split_adapter(a)[0] for a in each.lora)))
    for name, uses in names.items():
        if uses > 1:
            raise UsageError(
                f"two models or adapters are named {name}; name each model as in --model NAME=MODEL, or give each "
                "its own served-model-name and lora under `models` in a config file"
            )


def _check_adapters(options: UpOptions) -> None:
    try:
        parse_adapters(options.lora, (*options.served_model_name, options.model))
    except StartError as error:
        raise UsageError(f"--lora: {error}") from None


def _check_autoscaling(options: UpOptions) -> None:
    if (options.min_workers or options.max_workers) and not options.autoscales:
        one_pool = "it sizes two pools, and --disaggregate never has one, so leave them out"
        remedy = one_pool if options.disaggregate == "never" else "give an objective such as --ttft-slo"
        raise UsageError(f"--min-workers and --max-workers bound autoscaling; {remedy}")
    size = options.prefill + options.decode
    if not (options.min_workers or size) <= size <= (options.max_workers or size):
        raise UsageError(f"--prefill and --decode come to {size}, which is not from --min-workers to --max-workers")


def _check_nodes(options: UpOptions) -> None:
    if options.ray_address:
        found = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", options.ray_address, re.ASCII)
        if not found or not 0 < int(found[1]) < 65536:
            raise UsageError(f"--ray-address cannot be {options.ray_address!r}; give the head's, such as 10.0.0.1:6379")
    elif options.prefill_resource or options.decode_resource or options.prefill_label or options.decode_label:
        raise UsageError("resources and labels choose among the nodes of a Ray that is joined; give --ray-address")


def _with_model_found(options: UpOptions, folder: Path) -> UpOptions:
    """Make a model's folder absolute. The model is still served under the name that the user wrote."""
    if (path := absolute_if_local(options.model, folder)) == options.model:
        return options
    return replace(options, model=path, served_model_name=options.served_model_name or (options.model, path))
