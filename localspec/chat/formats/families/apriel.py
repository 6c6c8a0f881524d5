"""Apriel's thinking starts with a sentence, which its template only asks for."""

from dataclasses import replace

from localspec.chat.formats.description import Format, Span
from localspec.chat.formats.families.family import Family


def _correct(learnt: Format) -> Format:
    thought = Span("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n")
    return replace(learnt, thoughts=(thought,), noise=("[END FINAL RESPONSE]",))


FAMILY = Family(name="Apriel", signs=["[BEGIN FINAL RESPONSE]"], correct=_correct)
