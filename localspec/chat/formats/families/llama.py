"""Llama 3 may put a tag before a call, where its template writes none."""

from dataclasses import replace

from localspec.chat.formats.description import Format
from localspec.chat.formats.families.family import Family


def _correct(learnt: Format) -> Format:
    tagged = [replace(calls, opener="<|python_tag|>", is_only_read=True) for calls in learnt.calls]
    return replace(learnt, calls=(*learnt.calls, *tagged))


FAMILY = Family(name="Llama 3", signs=["<|start_header_id|>", "ipython", '"parameters"'], correct=_correct)
