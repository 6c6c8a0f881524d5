"""LFM2 calls tools in Python, which its earlier templates do not show."""

from dataclasses import replace

from localspec.chat.formats.description import Calls, Format
from localspec.chat.formats.families.family import Family
from localspec.chat.formats.notations.python_keywords import PYTHON

_CALLS = Calls(
    opener="<|tool_call_start|>[",
    call="«name»«arguments»",
    separator=", ",
    closer="]<|tool_call_end|>",
    notation=PYTHON,
)


def _correct(learnt: Format) -> Format:
    return replace(learnt, calls=learnt.calls or (_CALLS,))


FAMILY = Family(name="LFM2", signs=["List of tools: ", "<|im_start|>"], correct=_correct)
