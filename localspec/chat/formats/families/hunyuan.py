"""Hunyuan 3 thinks only when it is given an effort."""

from localspec.chat.formats.families.family import Family

FAMILY = Family(name="Hunyuan 3", signs=["hy_Assistant", "no_think"], when_thinking={"reasoning_effort": "high"})
