"""Muse has two more headers for text than its template shows for an answer."""

from dataclasses import replace

from localspec.chat.formats.description import Format
from localspec.chat.formats.families.family import Family


def _correct(learnt: Format) -> Format:
    asides = (learnt.answer._replace(opener=opener) for opener in (" to=commentary<|message|>", "<|message|>"))
    return replace(learnt, asides=tuple(asides))


FAMILY = Family(name="Muse", signs=["<atem:function_calls>", "<|eom|>"], correct=_correct)
