"""K2 Horizon has a tag for each effort."""

from dataclasses import replace

from localspec.chat.formats.description import Format, Span
from localspec.chat.formats.families.family import Family


def _correct(learnt: Format) -> Format:
    others = (Span(f"<ifm|{tag}>\n", f"</ifm|{tag}>") for tag in ("think_fast", "think_faster"))
    return replace(learnt, thoughts=(*learnt.thoughts, *others))


FAMILY = Family(name="K2 Horizon", signs=["ifm|think_fast"], correct=_correct)
