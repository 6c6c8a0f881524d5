"""Functionary 3.2 addresses each part of a reply, and its prompt has the first part's >>> already."""

from dataclasses import replace

from localspec.chat.formats.description import Calls, Format, Span
from localspec.chat.formats.families.family import Family
from localspec.chat.formats.notations.json_object import JSON


def _correct(learnt: Format) -> Format:
    calls = Calls(call="«name»\n«arguments»", separator=">>>", notation=JSON)
    return replace(learnt, answer=Span("all\n", ">>>"), calls=(calls,))


FAMILY = Family(name="Functionary 3.2", signs=[">>>all"], correct=_correct)
