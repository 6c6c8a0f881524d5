"""Kimi K2 knows a call by an id that holds its name. Some of its templates write only the id."""

from localspec.chat.formats.families.family import Family

FAMILY = Family(name="Kimi K2", signs=["<|tool_calls_section_begin|>"], call_id="functions.«name»:«index»")
