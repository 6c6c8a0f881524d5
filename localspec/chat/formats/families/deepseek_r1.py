"""DeepSeek R1's templates drop a call that has text beside it, or leave its turn open, or add an empty one."""

from dataclasses import replace

from localspec.chat.formats.description import Calls, Format
from localspec.chat.formats.families.family import Family
from localspec.chat.formats.notations.json_object import JSON

_CALLS = Calls(
    opener="<｜tool▁calls▁begin｜>",
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>«name»\n```json\n«arguments»\n```<｜tool▁call▁end｜>",
    separator="\n",
    closer="<｜tool▁calls▁end｜>",
    notation=JSON,
)


def _correct(learnt: Format) -> Format:
    return replace(learnt, calls=(_CALLS,))


FAMILY = Family(name="DeepSeek R1", signs=[_CALLS.opener, "```json"], correct=_correct, writes_calls=False)
