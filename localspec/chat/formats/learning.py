"""Learns a format from a template, by rendering replies whose parts are known and reading off what stands between."""

from dataclasses import replace

from localspec.chat.formats.alignment import common_end, common_start
from localspec.chat.formats.description import Calls, Format, Span
from localspec.chat.formats.learning_calls import learn_calls
from localspec.chat.formats.markup import tags
from localspec.chat.formats.notations.json_object import JSON
from localspec.chat.formats.notations.tagged import Tagged
from localspec.chat.formats.parser import UNNAMED_THOUGHTS
from localspec.chat.habits import TEXT, THOUGHT, Speaker

# For a template that shows no calls. Most models have seen this form.
GENERAL_CALLS = Calls(
    opener="<tool_call>\n",
    call='{"name": "«name»", "arguments": «arguments»}',
    separator="\n</tool_call>\n<tool_call>\n",
    closer="\n</tool_call>",
    notation=JSON,
)
_GENERAL_TAGGED_CALLS = replace(
    GENERAL_CALLS,
    call="<function=«name»>\n«arguments»</function>",
    notation=Tagged.untyped("<parameter=«key»>\n«value»\n</parameter>\n"),
)
_NAMED_THOUGHTS = (*UNNAMED_THOUGHTS, Span("<thought>", "</thought>"))


def learn(speaker: Speaker) -> Format:
    """It has no calls if neither the template nor its family shows any."""
    lead, _, ending = speaker.reply(TEXT).partition(TEXT)
    header, thought, answer_opener = _thought(speaker, lead)
    if not lead.startswith(header):  # the template puts more before the turn that it opens than before an earlier one
        header = lead

    def bare(reply: str) -> str:
        """Without the start of the turn, and any empty thought or answer."""
        rest = reply.removeprefix(common_start(reply, header))
        for mark in (*thought, answer_opener + thought.closer) if thought else ():
            if rest.lstrip().startswith(mark.strip()):
                rest = rest.lstrip().removeprefix(mark.strip())
        return rest

    if not answer_opener and tags(bare(lead)):
        answer_opener = bare(lead)
    calls = learn_calls(speaker, bare, ending) if speaker.habits.writes_calls else _described_calls(speaker)
    learnt = Format(
        name="learnt from the template", thoughts=(thought,) if thought else (), calls=(calls,) if calls else ()
    )
    if answer_opener:  # all of such a reply stands in tags, so none of them is ever text
        closer = thought.closer if thought else ""
        noise = tuple(dict.fromkeys(tags(answer_opener + closer + ending)))
        learnt = replace(learnt, answer=Span(answer_opener, closer), noise=noise)
    return speaker.family.correct(replace(learnt, name=speaker.family.name or learnt.name))


def _thought(speaker: Speaker, lead: str) -> tuple[str, Span | None, str]:
    """What starts the assistant's turn, what stands around a thought, and any opener of the answer after one."""
    opening = speaker.opening()
    before, found, after = speaker.reply(TEXT, THOUGHT).partition(THOUGHT)
    between = after.partition(TEXT)[0]
    if not found:  # many templates keep a thought only while calls go on
        before, found, after = speaker.reply("", THOUGHT, [{}]).partition(THOUGHT)
        between = _through_first_tag(after)
    opener = before.removeprefix(opening) if before.startswith(opening) else ""
    opener = opener if opener.strip() else _from_last_tag(before)
    if not (found and tags(opener) and tags(between)):
        named = _named_thought(speaker.template.source)
        return (opening.rpartition(named.opener)[0] or opening if named else opening), named, ""
    header = before.removesuffix(opener)
    answer_opener = common_end(lead.removeprefix(header), between.removeprefix(_through_first_tag(between)))
    answer_opener = answer_opener if tags(answer_opener) else ""
    return header, Span(opener, between.removesuffix(answer_opener)), answer_opener


def _named_thought(source: str) -> Span | None:
    """For a template that never writes a thought, but strips one or starts one."""
    named = next((span for span in _NAMED_THOUGHTS if span.opener in source or span.closer in source), None)
    return named and Span(named.opener, f"\n{named.closer}\n\n")


def _described_calls(speaker: Speaker) -> Calls | None:
    """For a template that asks for calls in the general form, and never writes one."""
    prompt = speaker.probe({"role": "user", "content": ""})
    if "<tool_call>" not in prompt:
        return None
    return _GENERAL_TAGGED_CALLS if "<function=" in prompt and "<parameter=" in prompt else GENERAL_CALLS


def _through_first_tag(text: str) -> str:
    return "".join(text.partition(tags(text)[0])[:2]) if tags(text) else ""


def _from_last_tag(text: str) -> str:
    """Nothing unless the text ends with it."""
    last = next(reversed(tags(text)), "")
    return text[text.rindex(last) :] if last and text.rstrip().endswith(last) else ""
