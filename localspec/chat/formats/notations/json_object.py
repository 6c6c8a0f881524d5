"""Arguments as a JSON object."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from localspec.chat.formats.notations.literals import LiteralReader
from localspec.chat.formats.stream import Reading, Send, Stream
from localspec.chat.grammars.rules import Rules
from localspec.chat.grammars.tool_schema import ToolSchema


class JsonObject:
    name = "JSON"
    markup: Sequence[str] = ()

    def __init__(self, comma: str = ", ", colon: str = ": ") -> None:
        self._comma = comma
        self._colon = colon

    def starts(self, tail: str) -> Sequence[str]:
        return ["{"]

    def write(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False, separators=(self._comma, self._colon))

    def read(self, stream: Stream, schema: ToolSchema, ends: Sequence[str], send: Send) -> Reading[None]:
        return LiteralReader(stream, send).value()

    def rule(self, rules: Rules, schema: ToolSchema) -> str:
        layout = {"item_separator": self._comma, "key_separator": self._colon}
        return rules.json(schema.standalone() | {"type": "object", "x-guidance": layout})


JSON = JsonObject()
COMPACT_JSON = JsonObject(",", ":")
