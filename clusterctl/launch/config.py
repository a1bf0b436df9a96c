"""Turn flags, a config file and the environment into one checked launch spec for the cluster's processes."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import msgspec
import yaml
from msgspec.structs import fields, replace

from clusterctl.errors import UsageError
from clusterctl.launch.options import FLAGS, UpOptions, choices
from clusterctl.launch.other_servers import UP, our_flag
from clusterctl.launch.spec import SECRET_VARIABLES, LaunchSpec, Secrets
from clusterctl.launch.tenants import read_tenants
from llm_engine.checkpoint.source.local import means_path
from llm_engine.config import SPECULATION_MODES
from llm_engine.spec.adapters import parse_adapters, split_adapter
from llm_engine.spec.errors import StartError

CONFIG_VERSION = "1"
FILE_BYTES = 1 << 20
FIELDS = {field.name: field for field in fields(UpOptions)}
SWITCHES = {name for name, field in FIELDS.items() if isinstance(field.default, bool)}
TIMES = {field.name: rule for field in FLAGS if (rule := get_args(field.type)[-1].extra.get("time"))}
FILE_OPTIONS = ("chat_template", "api_key_file", "admin_key_file", "tls_cert", "tls_key")


def make_launch_spec(flags: Mapping[str, Any], config_file: str | Path | None = None) -> LaunchSpec:
    """Check and merge the options, or raise UsageError. `flags` are by field name, and win over the file."""
    path = Path(config_file).expanduser().absolute() if config_file else None
    given = {}
    for name, value in flags.items():
        name = _known(name, "")
        flag = "--" + name.replace("_", "-")
        given[name] = read_tenants(value) if name == "tenants" else _checked(name, value, Path.cwd(), flag)
    values = _with_degrees(_read_config(path) if path else {}) | _with_degrees(given)
    if values.get("prefill") == 0:
        values.setdefault("prefill_tp", values.get("decode_tp", 1))  # an empty pool must not shape the KV or the memory
    options = _with_model_found(UpOptions(**values), path.parent if path and "model" not in flags else Path.cwd())
    if bool(options.tls_cert) != bool(options.tls_key):
        raise UsageError("--tls-cert and --tls-key go together; give both")
    if options.disaggregate == "always" and not options.prefill:
        raise UsageError("--disaggregate always needs a prefill worker; raise --prefill")
    if not options.prefill and options.prefill_tp != options.decode_tp:
        raise UsageError("with --prefill 0 there is only one degree of tensor parallelism; give just --tp")
    _check_adapters(options)
    _check_autoscaling(options)
    _check_nodes(options)
    return LaunchSpec(options, Secrets(*(os.environ.get(name) or None for name in SECRET_VARIABLES)))


def located_adapter(given: str, folder: Path) -> tuple[str, str]:
    """Return the name and the source in `NAME=PATH`, with a local path made absolute. Raise UsageError."""
    try:
        name, source = split_adapter(given)
    except StartError as error:
        raise UsageError(str(error)) from None
    return name, _absolute_if_local(source, folder)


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


def _with_degrees(values: dict[str, Any]) -> dict[str, Any]:
    """`tp` stands for the degree of each pool that is not given one beside it."""
    return ({"prefill_tp": values["tp"], "decode_tp": values["tp"]} if "tp" in values else {}) | values


def _with_model_found(options: UpOptions, folder: Path) -> UpOptions:
    """Make a model's folder absolute. The model is still served under the name that the user wrote."""
    if (path := _absolute_if_local(options.model, folder)) == options.model:
        return options
    return replace(options, model=path, served_model_name=options.served_model_name or (options.model, path))


def _absolute_if_local(name: str, folder: Path) -> str:
    """Return a path made absolute, or a hub id as it is."""
    path = os.path.abspath(folder / os.path.expanduser(name))
    return path if os.path.exists(path) or means_path(name, folder) else name


def _read_config(path: Path) -> dict[str, Any]:
    """Return the file's checked values by field name. A key without a value counts as left out."""
    text = _read_text(path)
    if not text.strip():
        raise UsageError(f"{path} is empty; write one `flag: value` a line, or leave out --config")
    # Nodes, because loading would lose a repeated key, and make the number 1e10 of a revision.
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise UsageError(_yaml_mistake(path, text, error)) from None
    except (yaml.YAMLError, RecursionError):
        raise UsageError(f"{path} is not valid YAML: it holds control characters or is nested too deeply") from None
    if root is None or _is_null(root):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold one `flag: value` a line, such as `decode: 2`")
    values: dict[str, Any] = {}
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}: "
        if not isinstance(key, yaml.ScalarNode):
            raise UsageError(f"{place}a key must be the name of a flag")
        name = key.value.replace("-", "_")
        if name == "version":
            if node.value != CONFIG_VERSION:
                raise UsageError(f"{place}this clusterctl reads version {CONFIG_VERSION} of the config file only")
            continue
        negated = name.startswith("no_") and name[3:] in SWITCHES
        name = name[3:] if negated else _known(name, place)
        if name in values:
            raise UsageError(f"{place}{key.value} is set twice; keep one")
        if name == "tenants":
            values[name] = read_tenants(node, path)
        elif not _is_null(node):
            value = _checked(name, _plain(node, name), path.parent, place + key.value)
            values[name] = not value if negated else value
    return values


def _yaml_mistake(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    """Name the line, and in plain words the tab, fence or no-break space that is often the cause."""
    mark = error.problem_mark
    place = f"{path}, line {mark.line + 1}" if mark else path
    if mark and text[mark.index : mark.index + 1] == "\t":
        return f"{place}: YAML does not allow the tab in column {mark.column + 1}; replace it with spaces"
    if mark and text.startswith("```", mark.index):
        return f"{place}: ``` is Markdown's code fence, and no part of YAML; remove that line"
    hint = " (the file has no-break spaces; make them plain ones)" if "\xa0" in text else ""
    return f"{place}: not valid YAML: {error.problem}{hint}"


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _plain(node: yaml.Node, name: str) -> object:
    """Return a node as text or a list of texts. Anything nested becomes {}, which no field accepts."""
    if isinstance(node, yaml.SequenceNode):
        return [item.value if isinstance(item, yaml.ScalarNode) else {} for item in node.value]
    if name == "lora" and isinstance(node, yaml.MappingNode):
        return [f"{k.value}={v.value}" if isinstance(v, yaml.ScalarNode) else {} for k, v in node.value]
    if not isinstance(node, yaml.ScalarNode):
        return {}
    return yaml.SafeLoader.bool_values.get(node.value.lower(), node.value) if name in SWITCHES else node.value


def _known(name: str, place: str) -> str:
    """Return the name if it is a field's, or raise UsageError with the field that may be meant."""
    if name in FIELDS:
        return name
    if ours := our_flag(name, UP):
        key = ours.removeprefix("--").replace("-", "_")
        remedy = f"its counterpart here is {f'{key[3:]}, set to false' if key.startswith('no_') else key}"
    elif close := difflib.get_close_matches(name.lower(), FIELDS, n=1, cutoff=0.7):
        remedy = f"did you mean {close[0]}?"
    else:
        remedy = "`clusterctl up --help` lists them"
    raise UsageError(f"{place}there is no option {name!r}; {remedy}")


def _checked(name: str, value: object, folder: Path, label: str) -> Any:
    """Return the value in its field's type. A path is made absolute, since the cluster runs in another folder."""
    if name in TIMES and not (value is None and FIELDS[name].default is None):
        try:
            return TIMES[name].read(value)
        except ValueError as error:
            raise UsageError(f"{label} cannot be {value!r}: {error}") from None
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
        checked = _absolute_if_local(checked, folder)
    if name == "lora":
        checked = tuple("=".join(located_adapter(each, folder)) for each in checked)
    if checked and name in FILE_OPTIONS:
        checked = os.path.abspath(folder / os.path.expanduser(checked))
        if not (os.path.isfile(checked) and os.access(checked, os.R_OK)):
            raise UsageError(f"{label}: there is no readable file {checked}")
    return checked


def _read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > FILE_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB; is it the right file?")
    return text
