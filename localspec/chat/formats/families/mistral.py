"""Mistral has had two forms of call, and files are often shipped with the other one's template."""

from dataclasses import replace

from localspec.chat.formats.description import Calls, Format
from localspec.chat.formats.families.family import Family
from localspec.chat.formats.notations.json_object import JSON

_LISTED = Calls(
    opener="[TOOL_CALLS][",
    call='{"name": "«name»", "arguments": «arguments»}',
    separator=", ",
    closer="]",
    notation=JSON,
)
_NAMED = Calls(call="[TOOL_CALLS]«name»[CALL_ID]«id»[ARGS]«arguments»", separator="", notation=JSON)


def _correct(learnt: Format) -> Format:
    others = (replace(calls, is_only_read=True) for calls in (_LISTED, _NAMED))
    return replace(learnt, calls=(*(learnt.calls or [_LISTED]), *others))


FAMILY = Family(name="Mistral", signs=["[TOOL_CALLS]"], correct=_correct)
