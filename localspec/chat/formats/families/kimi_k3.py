"""Each of Kimi K3's tags is three parts, so where one ends and the next begins cannot be told from its template."""

from dataclasses import replace

from localspec.chat.formats.description import Calls, Format, Span
from localspec.chat.formats.families.family import Family
from localspec.chat.formats.notations.tagged import Tagged
from localspec.chat.grammars.tool_schema import TYPES

_MEMBER = '<|open|>argument key="«key»" type="{}"<|sep|>«value»<|close|>argument<|sep|>'
_ANSWER = Span("<|open|>response<|sep|>", "<|close|>response<|sep|>")
_CALLS = Calls(
    opener=f"{_ANSWER.opener}{_ANSWER.closer}<|open|>tools<|sep|>",
    call='<|open|>call tool="«name»" index="«index»"<|sep|>«arguments»<|close|>call<|sep|>',
    separator="",
    closer="<|close|>tools<|sep|>",
    notation=Tagged({kind: _MEMBER.format("number" if kind == "integer" else kind) for kind in TYPES}),
)


def _correct(learnt: Format) -> Format:
    after_text = replace(_CALLS, opener="<|open|>tools<|sep|>")
    return replace(
        learnt,
        thoughts=(Span("<|open|>think<|sep|>", "<|close|>think<|sep|>"),),
        answer=_ANSWER,
        asides=(),
        calls=(_CALLS, after_text),
        noise=("<|close|>message<|sep|>", "<|end_of_msg|>"),
    )


FAMILY = Family(name="Kimi K3", signs=["<|open|>", "<|close|>", "<|end_of_msg|>"], correct=_correct)
