"""Read the config file, and check each value in it."""

from pathlib import Path
from typing import Any

import yaml

from clusterctl.errors import UsageError
from clusterctl.launch.tenants import read_tenants
from clusterctl.launch.values import (
    SWITCHES,
    check_model_count,
    check_model_field,
    checked_models,
    checked_value,
    known_name,
)

CONFIG_VERSION = "1"
FILE_BYTES = 1 << 20
MODEL_EXAMPLE = "`- {served-model-name: chat, model: ORG/NAME}`"


def read_config(path: Path) -> dict[str, Any]:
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
    return _read_mapping(root, path, is_model=False)


def _read_mapping(mapping: yaml.MappingNode, path: Path, is_model: bool) -> dict[str, Any]:
    """Return the values of the whole file, or of one entry of its `models`."""
    values: dict[str, Any] = {}
    for key, node in mapping.value:
        place = _place(key, path)
        if not isinstance(key, yaml.ScalarNode):
            raise UsageError(f"{place}a key must be the name of a flag")
        name = key.value.replace("-", "_")
        if name == "version" and not is_model:
            if node.value != CONFIG_VERSION:
                raise UsageError(f"{place}this clusterctl reads version {CONFIG_VERSION} of the config file only")
            continue
        if is_model and name == "name":
            raise UsageError(f"{place}name is the cluster's; a model's is served-model-name")
        negated = name.startswith("no_") and name[3:] in SWITCHES
        if name != "models":
            name = name[3:] if negated else known_name(name, place)
        if is_model:
            check_model_field(name, place)
        if name in values:
            raise UsageError(f"{place}{key.value} is set twice; keep one")
        if name == "tenants":
            values[name] = read_tenants(node, path)
        elif name == "models":  # An empty one is refused, since a reload would otherwise remove every model.
            values[name] = _read_models(node, path)
        elif name == "model" and not is_model and not _is_null(node):
            values[name] = checked_models(_plain(node, name), place + key.value)
        elif not _is_null(node):
            value = checked_value(name, _plain(node, name), path.parent, place + key.value)
            values[name] = not value if negated else value
    return values


def _read_models(node: yaml.Node, path: Path) -> list[dict[str, Any]]:
    if not isinstance(node, yaml.SequenceNode):
        raise UsageError(f"{_place(node, path)}models must be a list, with an entry such as {MODEL_EXAMPLE} for each")
    check_model_count(len(node.value), f"{_place(node, path)}models")
    models = []
    for entry in node.value:
        if isinstance(entry, yaml.MappingNode):
            models.append(_read_mapping(entry, path, is_model=True))
        elif isinstance(entry, yaml.ScalarNode) and not _is_null(entry):
            models.append({"model": checked_value("model", entry.value, path.parent, f"{_place(entry, path)}model")})
        else:
            raise UsageError(f"{_place(entry, path)}each entry of models is one model, such as {MODEL_EXAMPLE}")
    return models


def _place(node: yaml.Node, path: Path) -> str:
    return f"{path}, line {node.start_mark.line + 1}: "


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
