"""Gemma 4 writes its channel's markers even with thinking off, and waits for a result inside its own turn."""

from dataclasses import replace

from localspec.chat.formats.description import Format
from localspec.chat.formats.families.family import Family


def _correct(learnt: Format) -> Format:
    return replace(learnt, noise=("<|channel>", "<channel|>"), stops=("<|tool_response>",))


FAMILY = Family(name="Gemma 4", signs=["<|tool_call>", "<|channel>"], correct=_correct)
