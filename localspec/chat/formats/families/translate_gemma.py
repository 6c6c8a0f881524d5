"""TranslateGemma takes each of the user's messages as one part that names two languages."""

from localspec.chat.formats.families.family import Family, Variables
from localspec.chat.template import Turn
from localspec.errors import InvalidInputError

_LANGUAGES = ("source_lang_code", "target_lang_code")


def _rewrite(turns: list[Turn], variables: Variables) -> list[Turn]:
    if not all(key in variables for key in _LANGUAGES):
        raise InvalidInputError(
            "This model translates, and needs source_lang_code and target_lang_code, such as de and en. Give them in "
            "the message's text part or in chat_template_kwargs."
        )
    part = {"type": "text", **{key: variables[key] for key in _LANGUAGES}}
    return [
        {**turn, "content": [{**part, "text": turn["content"]}]} if turn["role"] == "user" else turn for turn in turns
    ]


FAMILY = Family(name="TranslateGemma", signs=_LANGUAGES, rewrite=_rewrite)
