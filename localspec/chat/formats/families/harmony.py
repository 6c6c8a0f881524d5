"""gpt-oss writes messages on channels. Its template shows only one of the headers that the model uses for a call."""

from dataclasses import replace

from localspec.chat.formats.description import Calls, Format, Span
from localspec.chat.formats.families.family import Family, Variables
from localspec.chat.formats.notations.json_object import JSON
from localspec.chat.template import Turn

_NEXT = "<|end|><|start|>assistant"
_OWN_HEADER = "<|channel|>commentary to=functions.«name» <|constrain|>json<|message|>"
_ENDINGS = ("«word»<|message|>", "«word»<|constrain|>«word»<|message|>")
_CALL_HEADERS = (
    "to=functions.«name»<|channel|>«word»",
    "<|channel|>«word» to=functions.«name»",
    "<|channel|>«word» to=functions.«name»<|channel|>«word»",
)


def _correct(learnt: Format) -> Format:
    separator = learnt.calls[0].separator if learnt.calls else None
    own = Calls(call=f"{_OWN_HEADER}«arguments»", separator=separator, notation=JSON)
    headers = [header + ending for header in _CALL_HEADERS for ending in _ENDINGS]
    others = [replace(own, call=f"{header}«arguments»", is_only_read=True) for header in headers]
    # A message to anything else, such as a tool that the model was trained with and lacks here, is not for the user.
    unaddressed = [Span(header.replace("functions.", ""), _NEXT) for header in headers]
    asides = [
        Span(f"<|channel|>{channel}{ending}", _NEXT) for channel in ("final", "commentary") for ending in _ENDINGS
    ]
    return replace(
        learnt,
        thoughts=(Span("<|channel|>analysis<|message|>", _NEXT), *unaddressed),
        answer=Span("<|channel|>final<|message|>", _NEXT),
        asides=tuple(asides),
        calls=(*(replace(calls, closer="") for calls in learnt.calls), own, *others),
        noise=("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>", "<|call|>", "<|return|>"),
    )


def _rewrite(turns: list[Turn], _variables: Variables) -> list[Turn]:
    return list(map(_with_text_as_thinking, turns))


def _with_text_as_thinking(turn: Turn) -> Turn:
    """The template writes the text beside a call as thinking, and refuses a turn that has both."""
    if not (turn.get("tool_calls") and turn.get("thinking") and turn["content"]):
        return turn
    return {**turn, "content": "", "thinking": f"{turn['thinking']}\n\n{turn['content']}"}


FAMILY = Family(name="Harmony", signs=["<|channel|>", "<|message|>"], correct=_correct, rewrite=_rewrite)
