"""Renders a model's Jinja chat template, in a sandbox, with the helpers that such templates expect."""

import json
from collections.abc import Iterable, Mapping, Sequence, Sized
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from localspec.errors import InvalidInputError

Turn = dict[str, Any]

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '' }}"
)
CHATML_STOP = "<|im_end|>"
_MAX_REPEAT = 10**7
_MAX_EXPONENT = 64
_WAY_OUT = "Pass a working one with --chat-template FILE."


class _RefusedError(Exception):
    """The template called raise_exception."""


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(SandboxedEnvironment):
    """Some templates append to lists, so they may change what they are given, which must be a copy."""

    # Jinja's own sandbox bounds range() alone, and these two can also fill the memory in one step.
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) if isinstance(side, Sized) else abs(side) for side in (left, right)]
        is_repeat = isinstance(left, Sized) or isinstance(right, Sized)
        if sizes[1] > _MAX_EXPONENT if operator == "**" else is_repeat and sizes[0] * sizes[1] > _MAX_REPEAT:
            raise OverflowError(f"the result of a {operator} is too large")
        return super().call_binop(context, operator, left, right)


class ChatTemplate:
    def __init__(self, source: str, origin: str, bos_token: str = "", eos_token: str = "") -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_refuse,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
            bos_token=bos_token,
            eos_token=eos_token,
        )
        self.source = source
        self._origin = origin
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            where = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise InvalidInputError(f"The chat template in {origin} is not valid{where}: {error} {_WAY_OUT}") from error

    def render(self, turns: Sequence[Turn], variables: Mapping[str, Any] | None = None, *, is_open: bool = True) -> str:
        """`is_open` asks for the start of the assistant's next turn too."""
        try:
            return self._template.render({**(variables or {}), "messages": turns, "add_generation_prompt": is_open})
        except _RefusedError as error:
            raise InvalidInputError(f"The model's chat template refuses these messages: {error}") from error
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidInputError(f"The chat template in {self._origin} failed: {error}. {_WAY_OUT}") from error


def _refuse(message: str) -> NoReturn:
    raise _RefusedError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes for HTML and sorts the keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_as_list, **options)


def _as_list(value: Iterable[object]) -> list[object] | None:
    """llama.cpp's filters give lists where Jinja's give generators."""
    return None if isinstance(value, jinja2.Undefined) else list(value)
