"""JSON schemas: relaxing one to what a grammar can enforce, and finding what values its properties take."""

import json
import logging
import re
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import unquote

logger = logging.getLogger("clusterctl.grammar")

LARK_KEYWORD = "x-lark"
"""Our own keyword for the Lark grammars of an object's string properties. It is checked, and never shown."""

_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "x-guidance"}
_UNENFORCED = {
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
}
_OFTEN_ENFORCED = {"pattern", "minProperties", "maxProperties", "multipleOf"}  # It depends on their values.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_SUBSCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_NAMED_SUBSCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_UNENFORCED_SUBSCHEMAS = {
    *("not", "if", "then", "else", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties")
}
_REGEX_PARTS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_COMBINATIONS = {"$ref", "allOf", "anyOf", "oneOf", "$defs", "definitions"}
_MAX_STEPS = 512


@cache
def note_relaxed(what: str) -> None:
    """Log once that something is not enforced. `what` is never a user's text, which bounds the log."""
    logger.warning("A schema was relaxed, because the grammar cannot enforce this: %s", what)


def relax(schema: dict[str, Any], loose: bool = False) -> dict[str, Any]:
    """Return the schema without what a grammar cannot enforce. `loose` also drops what it only sometimes can."""

    def relaxed(node: Any) -> Any:
        if isinstance(node, list):
            return [relaxed(each) for each in node]
        if not isinstance(node, dict):
            return node
        # This is how Zod writes a value that never occurs.
        return False if node.get("not") == {} else relaxed_keywords(node)

    def relaxed_keywords(node: dict[str, Any]) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for key, value in _with_equivalents(node, schema).items():
            if key in _ANNOTATIONS or key == LARK_KEYWORD or (loose and key in _OFTEN_ENFORCED):
                continue
            too_large = key in _BOUNDS and isinstance(value, int | float) and abs(value) >= 2**63
            if key in _UNENFORCED or too_large or (key == "format" and value not in _FORMATS):
                note_relaxed(key)
            elif key == "pattern" and isinstance(value, str):
                kept[key] = _without_look_around(value)
            elif key in _NAMED_SUBSCHEMAS and isinstance(value, dict):
                kept[key] = {name: relaxed(each) for name, each in value.items()}
            else:
                kept[key] = relaxed(value) if key in _SUBSCHEMAS else value
        if loose and isinstance(patterns := kept.pop("patternProperties", None), dict) and patterns:
            kept["additionalProperties"] = {"anyOf": list(patterns.values())}
        return kept

    return relaxed_keywords(schema)


def without_annotations(node: Any) -> Any:
    """Return a schema with all its rules, but without the notes that only lengthen it, and are often malformed."""
    if isinstance(node, list):
        return [without_annotations(each) for each in node]
    if not isinstance(node, dict):
        return node
    kept = {key: value for key, value in node.items() if key not in _ANNOTATIONS}
    for key, value in kept.items():
        if key in _NAMED_SUBSCHEMAS and isinstance(value, dict):
            kept[key] = {name: without_annotations(each) for name, each in value.items()}
        elif key in _SUBSCHEMAS or key in _UNENFORCED_SUBSCHEMAS:
            kept[key] = without_annotations(value)
        elif key == "required" and isinstance(value, list) and all(isinstance(name, str) for name in value):
            kept[key] = list(dict.fromkeys(value))
    return kept


def _with_equivalents(node: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """Say in keywords that a grammar can enforce what `propertyNames` and pydantic's UUID formats say."""
    if version := re.fullmatch(r"uuid(\d)", str(node.get("format"))):
        return {"pattern": f"^.{{14}}{version[1]}.{{4}}[89ab]", **node, "format": "uuid"}
    if "propertyNames" not in node or node.keys() & {"properties", "patternProperties"}:
        return node
    choices = alternatives(node["propertyNames"], root)
    names, values = Property(choices).listed_values, node.get("additionalProperties", True)
    rest = {key: value for key, value in node.items() if key != "propertyNames"}
    # Each name repeats the values' schema, which nested records would multiply.
    if names is not None and "propertyNames" not in (text := json.dumps(values)) and len(names) * len(text) < 2**15:
        return rest | {"properties": dict.fromkeys(map(str, names), values), "additionalProperties": False}
    if len(choices) == 1 and isinstance(pattern := choices[0].get("pattern"), str):
        return rest | {"patternProperties": {_without_look_around(pattern): values}, "additionalProperties": False}
    return rest if choices == [{"type": "string"}] else node


def _without_look_around(pattern: str) -> str:
    """Return a regex without its look-ahead, look-behind and word boundaries, so that it matches no less."""
    kept, depth = [], 0
    for part in _REGEX_PARTS.findall(pattern):
        if depth:  # within a look-around
            depth += 1 if part.startswith("(") else -1 if part == ")" else 0
        elif part.startswith("(?") or part in (r"\b", r"\B"):
            depth = 1 if part.startswith("(") else 0
            note_relaxed("look-around in a pattern")
        else:
            kept.append(part)
    return "".join(kept)


class Property(NamedTuple):
    """One property of an object's schema."""

    alternatives: list[dict[str, Any]]  # A value fits one of these, which have no `$ref` or `anyOf` at their top.

    @property
    def listed_values(self) -> list[Any] | None:
        """All the values that it takes, if its schema lists them."""
        lists = [_listed(each) for each in self.alternatives]
        return None if None in lists else [value for values in lists for value in values or ()]

    @property
    def types(self) -> set[str] | None:
        """The JSON types that it takes, or None if it takes any or names one that JSON lacks."""
        types: set[str] = set()
        for each in self.alternatives:
            if (values := _listed(each)) is not None:
                types.update(_TYPE_NAMES.get(type(value), "null") for value in values)
            elif "type" in each:
                types.update(map(str, each["type"] if isinstance(each["type"], list) else [each["type"]]))
            else:
                return None
        return types if types <= {*_TYPE_NAMES.values(), "null"} else None

    def admits(self, value: Any) -> bool:
        """Tell whether it takes values of this one's type."""
        name, types = _TYPE_NAMES.get(type(value), "null"), self.types
        return types is None or name in types or (name == "integer" and "number" in types)


def _listed(schema: dict[str, Any]) -> list[Any] | None:
    if "const" in schema or schema.get("type") == "null":
        return [schema.get("const")]
    return (schema["enum"] or None) if isinstance(schema.get("enum"), list) else None


def alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """Resolve the references, unions and intersections at the top of a schema. One that has too many takes anything."""
    found: list[dict[str, Any]] = []
    waiting: list[tuple[dict[str, Any], list[Any]]] = [({}, [schema])]  # the keywords so far, and the parts to add
    for _ in range(_MAX_STEPS):
        if not waiting:
            return found
        merged, parts = waiting.pop(0)
        if not parts:
            found += [merged, {"type": "null"}] if merged.get("nullable") is True else [merged]
        elif isinstance(node := parts[0], dict):
            merged, parts = _merged(merged, node), parts[1:]
            if isinstance(reference := node.get("$ref"), str):
                parts.append(_resolved(reference, root))
            if isinstance(intersection := node.get("allOf"), list):
                parts += intersection
            union = node.get("anyOf", node.get("oneOf"))
            waiting += [(merged, [*parts, each]) for each in union] if isinstance(union, list) else [(merged, parts)]
        elif node is not False:
            waiting.append((merged, parts[1:]))
    return [{}]


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of both schemas, with the properties of both. Of any other keyword, the second's wins."""
    merged = first | {key: value for key, value in second.items() if key not in _COMBINATIONS}
    if all(isinstance(each.get("properties"), dict) for each in (first, second)):
        merged["properties"] = first["properties"] | second["properties"]
    if all(isinstance(each.get("required"), list) for each in (first, second)):
        merged["required"] = first["required"] + second["required"]
    return merged


def _resolved(reference: str, root: dict[str, Any]) -> Any:
    """Return what a JSON pointer names, or None."""
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
