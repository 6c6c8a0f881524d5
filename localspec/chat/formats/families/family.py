"""What a family of models can say that its template does not show."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from localspec.chat.formats.description import Format
from localspec.chat.template import Turn

Variables = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    signs: Sequence[str] = ()  # its templates hold all of these
    correct: Callable[[Format], Format] = lambda learnt: learnt
    call_id: str = ""  # markup for the ids that its calls must have
    writes_calls: bool = True  # false if its template writes them wrongly, so that they go in the text
    when_thinking: Variables = field(default_factory=dict)  # for a template that does not read enable_thinking
    more_variables: Callable[[Variables], Variables] = lambda _variables: {}
    rewrite: Callable[[list[Turn], Variables], list[Turn]] = lambda turns, _variables: turns
