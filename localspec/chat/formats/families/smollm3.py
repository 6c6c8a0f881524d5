"""With thinking on, SmolLM3's template writes no thought in an earlier turn. After a call without one, the model
often calls again or never closes its next thought. After an empty one it answers."""

from localspec.chat.formats.families.family import Family, Variables
from localspec.chat.template import Turn

_EMPTY_THOUGHT = "<think>\n\n</think>\n"


def _rewrite(turns: list[Turn], variables: Variables) -> list[Turn]:
    system = turns[0]["content"] if turns[0]["role"] == "system" else ""
    if "/no_think" in system or not ("/think" in system or variables.get("enable_thinking", True)):
        return turns  # the template writes it
    return [{**turn, "content": _EMPTY_THOUGHT + turn["content"]} if _is_a_bare_call(turn) else turn for turn in turns]


def _is_a_bare_call(turn: Turn) -> bool:
    return turn["role"] == "assistant" and "<tool_call>" in turn["content"] and "</think>" not in turn["content"]


FAMILY = Family(name="SmolLM3", signs=["named SmolLM", "/no_think"], rewrite=_rewrite)
