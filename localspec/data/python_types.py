"""JSON Schemas for Python's own classes and functions. Importing it loads pydantic."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from localspec.errors import InvalidInputError


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        """A title only repeats its field's name, and would take tokens of the prompt."""
        return False

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().typed_dict_schema(schema))


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A class ignores keys that it does not have, so the model is kept from writing any."""
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


def schema_of(name: str, kind: Any) -> dict[str, Any]:
    try:
        return pydantic.TypeAdapter(kind).json_schema(schema_generator=_Generator)
    except (
        pydantic.PydanticUserError,
        pydantic.PydanticUndefinedAnnotation,
        TypeError,
        NameError,
        ValueError,
    ) as error:
        why = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise InvalidInputError(f"{name} has no JSON Schema ({why}). Use types that pydantic can describe.") from None


def tool_of(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """Its docstring is its description. A pydantic class stands for a tool that takes its fields."""
    named = function.func if isinstance(function, functools.partial) else function
    if not getattr(named, "__name__", "").isidentifier():
        raise InvalidInputError(f"{name} has no name for the model to call it by. Define it with def.")
    parameters = schema_of(name, function)
    if parameters.get("type") != "object" and "$ref" not in parameters:
        raise InvalidInputError(f"{name} must be a function whose arguments can all be given by name.")
    description = inspect.cleandoc(named.__doc__ or "")
    return {"function": {"name": named.__name__, "description": description, "parameters": parameters}}
