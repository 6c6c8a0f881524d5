"""Granite 3's templates describe its calls and its thinking in words, and never write them."""

from dataclasses import replace

from localspec.chat.formats.description import Calls, Format, Span
from localspec.chat.formats.families.family import Family
from localspec.chat.formats.notations.json_object import JSON

_CALLS = Calls(
    opener="<|tool_call|>[",
    call='{"name": "«name»", "arguments": «arguments»}',
    separator=", ",
    closer="]",
    notation=JSON,
)


def _correct(learnt: Format) -> Format:
    # The smaller models also spell the opener as text or leave it out, and often forget the tool's name.
    others = (replace(_CALLS, opener=opener, is_only_read=True) for opener in ("<tool_call>[", "["))
    asides = (Span("<response>", "</response>"),) if learnt.thoughts else ()
    return replace(learnt, calls=(_CALLS, *others), asides=asides, holds_calls=True)


FAMILY = Family(
    name="Granite 3",
    signs=["<|start_of_role|>", "<|tool_call|>"],
    correct=_correct,
    when_thinking={"thinking": True},
)
