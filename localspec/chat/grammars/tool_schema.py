"""A tool's schema, read without trust: whatever is missing, wrong or circular in it says nothing."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from localspec.chat.grammars.json_schema import Json, referred_to, subschemas

TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
# A definition is read again for each part that refers to it, so every look at one is bounded.
_MAX_FORMS = 200
_MAX_CHOICES = 500
_MAX_OUTLINE_DEPTH = 6
_MAX_OUTLINE_PARTS = 500  # below the top level


class Property(NamedTuple):
    schema: "ToolSchema"
    is_required: bool


class ToolSchema:
    """A part of a schema, which may refer to the rest."""

    def __init__(self, node: object = None, root: Mapping[str, Any] | None = None) -> None:
        self._node: Json = node if isinstance(node, dict) else {}
        self._root = self._node if root is None else root

    @functools.cached_property
    def types(self) -> list[str]:
        """Empty if it names none."""
        named = set()
        for form, _ in self._forms:
            stated = form.get("type")
            named |= {str(kind) for kind in (stated[: len(TYPES)] if isinstance(stated, list) else [stated])}
            named |= {"string" for choice in _choices(form)[:_MAX_CHOICES] if isinstance(choice, str)}
        return [kind for kind in TYPES if kind in named]

    @functools.cached_property
    def choices(self) -> list[str]:
        """The only strings that it takes. None if it takes any, or very many."""
        forms = [form for form, _ in self._forms]
        if any(form.get("type") == "string" and not _choices(form) for form in forms):
            return []
        if sum(len(_choices(form)) for form in forms) > _MAX_CHOICES:
            return []
        return [choice for form in forms for choice in _choices(form) if isinstance(choice, str)]

    @functools.cached_property
    def properties(self) -> dict[str, Property]:
        required = set()
        schemas: dict[str, object] = {}
        for form, is_certain in self._forms:
            if is_certain and isinstance(form.get("required"), list):
                required |= set(map(str, form["required"]))
            if isinstance(form.get("properties"), dict):
                schemas |= {key: value for key, value in form["properties"].items() if key not in schemas}
        return {key: Property(ToolSchema(value, self._root), key in required) for key, value in schemas.items()}

    @property
    def takes_any_key(self) -> bool:
        """Whether it names no keys, and rules none out."""
        return not any("properties" in form or form.get("additionalProperties") is False for form, _ in self._forms)

    def member(self, key: str) -> "ToolSchema":
        return self.properties[key].schema if key in self.properties else self._below("additionalProperties")

    @functools.cached_property
    def items(self) -> "ToolSchema":
        return self._below("items")

    def standalone(self) -> Json:
        """With the definitions that it uses, and no others."""
        numbers: dict[int, int] = {}
        targets: list[Json] = []

        def copied(value: Any) -> Any:
            if isinstance(value, list):
                return [copied(each) for each in value]
            if not isinstance(value, dict):
                return value
            copy = {key: copied(each) for key, each in value.items()}
            if (target := referred_to(value, self._root)) is not None:
                if id(target) not in numbers:
                    numbers[id(target)] = len(targets)
                    targets.append(target)
                copy["$ref"] = f"#/$defs/{numbers[id(target)]}"
            return copy

        def without_definitions(node: Json) -> Json:
            return {key: value for key, value in node.items() if key not in ("$defs", "definitions", "$id")}

        schema: Json = copied(without_definitions(self._node))
        # The list grows as its members are copied.
        definitions = {str(number): copied(without_definitions(target)) for number, target in enumerate(targets)}
        return schema | ({"$defs": definitions} if definitions else {})

    def outline(self, *, for_a_template: bool = False) -> Json:
        """Types, properties and choices of strings alone, which can always be enforced.

        Templates also expect each part to have a description and exactly one type.
        """
        parts = 0

        def outlined(schema: ToolSchema, depth: int) -> Json:
            nonlocal parts
            goes_on = depth < _MAX_OUTLINE_DEPTH and parts < _MAX_OUTLINE_PARTS
            properties = schema.properties if goes_on else {}
            parts += len(properties) if depth else 0
            types = (schema.types or (["object"] if properties else [])) if depth else ["object"]
            part: Json = {"type": types} if types else {}
            if for_a_template:
                types = types[:1] or ["string"]
                part = {"type": types[0], "description": str(schema._node.get("description") or "")}
            if schema.choices and types == ["string"]:
                part["enum"] = schema.choices
            if "array" in types:
                part["items"] = outlined(schema.items if goes_on else ToolSchema(), depth + 1)
            if "object" in types and (properties or for_a_template):
                part["properties"] = {key: outlined(each.schema, depth + 1) for key, each in properties.items()}
                part["required"] = [key for key, each in properties.items() if each.is_required]
                part["additionalProperties"] = False
            return part

        return outlined(self, 0) | {"type": "object"}

    def _below(self, keyword: str) -> "ToolSchema":
        below = (each for form, _ in self._forms for each in subschemas(form, keyword))
        return ToolSchema(next(below, None), self._root)

    @functools.cached_property
    def _forms(self) -> list[tuple[Json, bool]]:
        """It, what it refers to and its alternatives, each with whether it is sure to apply. If they are too many,
        it alone."""
        forms = [(self._node, True)]
        seen = {id(self._node)}
        visits = 0
        for form, is_certain in forms:
            for other, applies in self._next_forms(form):
                visits += 1
                if visits > _MAX_FORMS:
                    return [(self._node, True)]
                if id(other) not in seen:
                    seen.add(id(other))
                    forms.append((other, is_certain and applies))
        return forms

    def _next_forms(self, form: Json) -> Iterator[tuple[Json, bool]]:
        if (target := referred_to(form, self._root)) is not None:
            yield target, True
        yield from ((other, True) for other in subschemas(form, "allOf"))
        yield from ((other, False) for other in subschemas(form, "anyOf", "oneOf"))


def _choices(form: Json) -> list[Any]:
    listed = [form["const"]] if "const" in form else form.get("enum")
    return listed if isinstance(listed, list) else []
