"""Describes the public surface as lines of text, so that two versions of it can be compared.

A line is a fact that a caller may rely on. A line with DEMANDS in it lists what callers must supply, and a later
version keeps it if its own list is no longer.
"""

import dataclasses
import importlib
import inspect
import re
import typing
from collections import defaultdict
from enum import Enum
from importlib.metadata import distribution
from pathlib import Path

import typer
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

import clusterctl
import kv_store
from tests.release import internals

DEMANDS = " demands:"
API_MODULES = ("admin_pb2", "admin_pb2_grpc", "inference_pb2", "inference_pb2_grpc", "trailers")


def lost_lines(recorded, current):
    """Returns the lines of `recorded` that `current` does not keep."""
    current = set(current)
    demands = defaultdict(list)  # A field that takes several kinds of object has a list for each.
    for owner, found, names in (line.partition(DEMANDS) for line in current):
        if found:
            demands[owner].append(set(names.split()))

    def is_kept(line):
        owner, found, names = line.partition(DEMANDS)
        return any(each <= set(names.split()) for each in demands[owner]) if found else line in current

    return [line for line in recorded if not is_kept(line)]


def describe(http, router_status):
    """Returns the lines of each part of the surface. `http` is the client of a cluster that has served a request."""
    parts = {
        "commands": _commands(typer.main.get_command(internals.COMMAND_LINE), "clusterctl"),
        "up-defaults": (f"{key} = {value!r}" for key, value in internals.up_options().items()),
        "environment": _environment_variables(),
        "entry-points": (
            f"{point.group} {point.name}" for point in distribution("clusterctl").entry_points if point.load()
        ),
        "python": _python(),
        "grpc": _grpc(),
        "http": _http(http.get("/openapi.json").json()),
        "errors": (" ".join(map(str, (code, *answers))) for code, answers in internals.error_codes().items()),
        "metrics": _metrics(http.get("/metrics").text),
        "router-status": json_fields(router_status),
    }
    return {name: sorted(set(lines)) for name, lines in parts.items()}


def json_fields(value, path=""):
    """Yields the path of every field. Types are left out, as many fields are null at times."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from json_fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from json_fields(item, f"{path}[]")


def _demands(owner, names):
    return " ".join([owner + DEMANDS, *sorted(names)])


def _commands(command, path):
    yield path
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    labels = {each.name: [f"argument-{place}"] for place, each in enumerate(arguments)}
    for parameter in command.params:
        for label in labels.setdefault(parameter.name, [*parameter.opts, *parameter.secondary_opts]):
            yield from (f"{path} {label} takes {kind}" for kind in _accepted(parameter.type_descriptor.annotation))
            if parameter.multiple or parameter.nargs != 1:
                yield f"{path} {label} repeats"
            if parameter.envvar:
                yield f"{path} {label} reads ${parameter.envvar}"
            if parameter.default is not None:
                yield f"{path} {label} = {_shown(parameter.default)}"
            if re.fullmatch(r"[a-z][\w-]*(\|[\w-]+)+", parameter.metavar or ""):  # `up` checks its choices itself
                yield from (f"{path} {label} takes {choice}" for choice in parameter.metavar.split("|"))
    yield _demands(path, (labels[each.name][0] for each in command.params if each.required))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(subcommand, f"{path} {name}")


def _accepted(annotation):
    """Yields the words that a flag allows, or the name of its type."""
    if isinstance(annotation, str):
        yield annotation
    elif parts := typing.get_args(annotation):
        yield from (kind for part in parts for kind in _accepted(part))
    elif issubclass(annotation, Enum):
        yield from (member.value for member in annotation)
    else:
        yield f"<{annotation.__name__}>"


def _shown(default):
    return repr(default.value if isinstance(default, Enum) else default)


def _environment_variables():
    root = Path(clusterctl.__file__).parents[1]
    for package in root.glob("*/__init__.py"):
        for path in package.parent.rglob("*.py"):
            yield from re.findall(r'"(CLUSTERCTL_[A-Z_]+)"', path.read_text())


def _python():
    exports = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (clusterctl, kv_store)
        for name in module.__all__
    }
    described = {clusterctl.Reply: "clusterctl.Reply", clusterctl.Delta: "clusterctl.Delta"}
    for path, value in exports.items():
        yield path
        if inspect.isclass(value):
            yield from _signature(path, value)
            yield from _members(path, value, described)
            yield from (f"{path} is a {base.__name__}" for base in value.__mro__[1:-1] if base.__module__ == "builtins")
            yield _demands(f"a subclass of {path}", getattr(value, "__abstractmethods__", ()))


def _members(path, cls, named):
    """A record that is not in `named` goes by the path on which a caller meets it, exported or not."""
    hints = _hints(cls)
    protocols = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__aiter__")
    for name in {*dir(cls)} - {*dir(Exception), *dir(tuple)} | {*hints}:
        if name.startswith("_") and name not in protocols:
            continue
        member, hint = getattr(cls, name, None), hints.get(name)
        yield f"{path}.{name}"
        if inspect.isfunction(member) and name not in protocols:
            waits = inspect.iscoroutinefunction(member)
            yield f"{path}.{name} is {'a coroutine function' if waits else 'called without await'}"
            yield from _signature(f"{path}.{name}", member)
            name, hint = f"{name}()", _hints(member).get("return")
        for record in _records_in(hint):
            if record in named:
                yield f"{path}.{name} holds {named[record]}"
            else:
                yield from _members(f"{path}.{name}", record, named | {record: f"{path}.{name}"})


def _hints(owner):
    return typing.get_type_hints(owner, localns={name: getattr(clusterctl, name) for name in clusterctl.__all__})


def _records_in(hint):
    is_record = dataclasses.is_dataclass(hint) or hasattr(hint, "_fields") or hasattr(hint, "__struct_fields__")
    if inspect.isclass(hint) and is_record:
        yield hint
    for part in typing.get_args(hint):
        yield from _records_in(part)


def _signature(path, function):
    if inspect.isclass(function) and function.__init__ is Exception.__init__:
        return
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = []
    for place, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}({'*' if each.kind == each.VAR_POSITIONAL else '**'})"
            continue
        if each.kind != each.KEYWORD_ONLY:
            yield f"{path}({each.name}) is argument {place}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{path}({each.name}) is a keyword"
        if each.default is each.empty:
            required.append(each.name)
        else:
            yield f"{path}({each.name}) = {_shown(each.default)}"
    yield _demands(f"{path}()", required)


def _grpc():
    for name in API_MODULES:
        module = importlib.import_module(f"clusterctl_api.v1.{name}")
        for attribute, value in vars(module).items():
            if not (attribute.startswith(("_", "GRPC_")) or inspect.ismodule(value)):
                yield f"{module.__name__}.{attribute}" + (f" = {value!r}" if isinstance(value, str) else "")
        if name.endswith("_pb2"):
            file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
            yield from _messages(file.package, file.message_type, file.enum_type)
            for service in file.service:
                for method in service.method:
                    takes = "stream " * method.client_streaming + method.input_type
                    gives = "stream " * method.server_streaming + method.output_type
                    yield f"rpc {file.package}.{service.name}/{method.name}({takes}) returns ({gives})"


def _messages(scope, messages, enums):
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        for field in message.field:
            kind = field.type_name or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            if field.label == field.LABEL_REPEATED or field.proto3_optional:
                kind = f"{'optional' if field.proto3_optional else 'repeated'} {kind}"
            elif field.HasField("oneof_index"):
                kind = f"{kind} in oneof {message.oneof_decl[field.oneof_index].name}"
            yield f"{scope}.{message.name}.{field.name} = {field.number}: {kind}"
        yield from _messages(f"{scope}.{message.name}", message.nested_type, message.enum_type)


def _http(document):
    def fields(path, schema, is_request, within=()):
        if reference := schema.get("$ref"):
            if reference not in within:
                target = document["components"]["schemas"][reference.rpartition("/")[2]]
                yield from fields(path, target, is_request, (*within, reference))
            return
        words = schema.get("enum", [schema["const"]] if "const" in schema else [])
        yield from (f"{path} may be {word!r}" for word in words)
        if not schema:
            yield f"{path}: any"
        if schema.get("type", "null") != "null":
            yield f"{path}: {schema['type']}"
        if is_request and "default" in schema:
            yield f"{path} = {schema['default']!r}"
        if is_request and "properties" in schema:
            yield _demands(path, schema.get("required", ()))
        parts = [(path, each) for each in (*schema.get("anyOf", ()), schema.get("contentSchema"))]
        parts += [(f"{path}[]", each) for each in (schema.get("items"), *schema.get("prefixItems", ()))]
        parts += [(f"{path}.*", schema.get("additionalProperties"))]
        parts += [(f"{path}.{name}", each) for name, each in schema.get("properties", {}).items()]
        for part_path, part in parts:
            if isinstance(part, dict):
                yield from fields(part_path, part, is_request, within)

    for route, methods in document["paths"].items():
        for method, operation in methods.items():
            start = f"{method.upper()} {route}"
            yield start if "security" in operation else f"{start} needs no key"
            bodies = {"request": operation.get("requestBody", {}), **operation["responses"]}
            for name, body in bodies.items():
                for media_type, content in body.get("content", {}).items():
                    label = name if media_type == "application/json" else f"{name}({media_type})"
                    yield from fields(f"{start} {label}", content["schema"], name == "request")


def _metrics(text):
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            yield f"{sample.name}: {family.type}"
            for label, value in sample.labels.items():
                yield f"{sample.name} {label}" + ("" if label in ("model_name", "le") else f"={value}")
