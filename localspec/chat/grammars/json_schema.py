"""A JSON Schema as a Lark expression, with what it expands to."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from localspec.chat.grammars.limits import (
    MAX_CHOICES,
    MAX_PROPERTIES,
    MAX_UNTRIED_SIZE,
    Source,
    check_choices,
    check_expansion,
    post_order,
)

Json = dict[str, Any]

# JSON goes on one line, spaced as models usually write it. With free white space, a weak model can fill the context
# with it, and fewer tokens are forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_MEMBERS = ("properties", "patternProperties", "additionalProperties", "items", "prefixItems", "additionalItems")
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema", "$defs", "definitions"}
_COMBINATIONS = {"$ref", "allOf", "anyOf", "oneOf"}
# Keywords that llguidance refuses, with the values at which they rule nothing out.
_IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
    "unevaluatedProperties": (True, {}),
    "unevaluatedItems": (True, {}),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "deprecated": (True, False),
}
_PATTERN_SIZE = 50  # a regular expression costs about as much to compile as this many parts


class _Measure(NamedTuple):
    size: int = 1
    branches: int = 1  # the alternatives at its top, each of which is copied when it is merged with another schema
    depth: int = 0


def to_lark(schema: Mapping[str, Any], *, lenient: bool = False) -> Source:
    """`lenient` ignores keywords that cannot be enforced, where otherwise they are an error."""
    root: Json = json.loads(json.dumps(schema))
    nodes = _reachable(root)
    for node in nodes:
        for keyword in node.keys() & _IDLE_VALUES:
            if node[keyword] in _IDLE_VALUES[keyword]:
                del node[keyword]
    size = _size(nodes, root)
    options = root.get("x-guidance")
    root["x-guidance"] = {**_LAYOUT, "lenient": lenient, **(options if isinstance(options, dict) else {})}
    return Source(f"%json {json.dumps(root)}", size)


def referred_to(node: Mapping[str, Any], root: Mapping[str, Any]) -> Json | None:
    """What the node's $ref points at, if that is a schema in this document."""
    reference = node.get("$ref")
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target if isinstance(target, dict) else None


def subschemas(node: Mapping[str, Any], *keywords: str) -> Iterator[Json]:
    for keyword in keywords:
        value = node.get(keyword)
        if keyword in ("properties", "patternProperties"):
            value = list(value.values()) if isinstance(value, dict) else None
        yield from (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict))


def _children(node: Json, root: Json) -> list[Json]:
    target = referred_to(node, root)
    return [*subschemas(node, *_MEMBERS, "allOf", "anyOf", "oneOf"), *([] if target is None else [target])]


def _reachable(root: Json) -> list[Json]:
    """The schemas in use, each after its children."""
    nodes = {id(root): root}

    def children_of(identity: int) -> dict[int, Json]:
        children = {id(child): child for child in _children(nodes[identity], root)}
        nodes.update(children)
        return children

    return [nodes[identity] for identity in post_order(id(root), children_of)]


def _size(nodes: list[Json], root: Json) -> int:
    """A definition is compiled once, and once more for each schema that it is merged with."""
    measures: dict[int, _Measure] = {}
    for node in nodes:
        measure = _measure(node, root, measures)
        check_expansion("schema", max(measure.size, measure.branches), measure.depth)
        measures[id(node)] = measure
    shared = {id(root), *(id(referred_to(node, root)) for node in nodes)}
    size = sum(measures[identity].size for identity in shared & measures.keys())
    check_expansion("schema", size)
    # These lead where only llguidance can follow.
    is_opaque = any("$ref" in node and referred_to(node, root) is None for node in nodes)
    is_opaque |= any("$id" in node for node in nodes[:-1])
    return size + MAX_UNTRIED_SIZE * is_opaque


def _measure(node: Json, root: Json, measures: Mapping[int, _Measure]) -> _Measure:
    def measured(*keywords: str) -> list[_Measure]:
        return [measures.get(id(child), _Measure()) for child in subschemas(node, *keywords)]

    def merged(child: Json) -> _Measure:
        target = measures.get(id(referred_to(child, root)), _Measure(size=0))
        return _Measure(measures.get(id(child), _Measure()).size + target.size, _branches(child, root, measures))

    is_constrained = bool(node.keys() - _ANNOTATIONS - _COMBINATIONS)
    is_merge = is_constrained or "allOf" in node or len(node.keys() & _COMBINATIONS) > 1
    parts = [_Measure(_own_size(node) + sum(member.size for member in measured(*_MEMBERS)))]
    parts += map(merged, subschemas(node, "allOf"))
    for keyword in node.keys() & {"anyOf", "oneOf"}:
        options = list(map(merged, subschemas(node, keyword))) if is_merge else measured(keyword)
        parts.append(_Measure(sum(each.size for each in options), sum(each.branches for each in options) or 1))
    if is_merge and "$ref" in node:
        parts.append(measures.get(id(referred_to(node, root)), _Measure()))
    branches = 1
    for part in parts:
        branches *= part.branches
        check_expansion("schema", branches)
    depth = max((measures.get(id(child), _Measure()).depth for child in _children(node, root)), default=0)
    return _Measure(sum(part.size * (branches // part.branches) for part in parts), branches, depth + 1)


def _branches(node: Json, root: Json, measures: Mapping[int, _Measure]) -> int:
    return max(measures.get(id(each), _Measure()).branches for each in (node, referred_to(node, root)))


def _own_size(node: Json) -> int:
    def count(keyword: str) -> int:
        return len(node[keyword]) if isinstance(node.get(keyword), list | dict | str) else 0

    listed = node["enum"] if isinstance(node.get("enum"), list) else []
    others = [choice for choice in listed if not isinstance(choice, str)]
    choices = len(others) + count("anyOf") + count("oneOf")
    check_choices("schema", choices, MAX_CHOICES, "alternatives in one place, other than strings")
    check_choices("schema", count("properties"), MAX_PROPERTIES, "properties in one object")
    # A constant is compiled as a schema with a part for each of its values.
    size = 1 + len(listed) + count("required") + json.dumps([node.get("const"), others]).count(",") - 1
    size += _PATTERN_SIZE + count("pattern") if "pattern" in node else 0
    # Each pattern is checked against every other, and each property that may be the only one gets a rule of its own.
    size += count("patternProperties") * (count("patternProperties") + _PATTERN_SIZE)
    return size + (count("properties") ** 2 if node.keys() & {"minProperties", "maxProperties"} else 0)
