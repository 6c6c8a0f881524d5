"""/set, /think and /system, with Ollama's spellings."""

import difflib
import json
import re
from dataclasses import replace
from typing import Any

from localspec.cli.chat.conversation import REPLY_OPTIONS
from localspec.cli.chat.display import note
from localspec.cli.chat.session import Session
from localspec.data.declarations import Option, options_of
from localspec.data.options import LoadOptions
from localspec.errors import InvalidInputError

ANY_OBJECT = {"type": "object"}
LOADING_OPTIONS = {
    name: options_of(LoadOptions)[name] for name in ("ctx_size", "draft", "gpu_layers", "threads", "cache_type")
}
OPTIONS = REPLY_OPTIONS | LOADING_OPTIONS
# What each changes in the view, and what is said.
SWITCHES: dict[str, tuple[dict[str, Any], str]] = {
    "verbose": ({"statistics": "verbose"}, "Replies end with their speed, and the prompt's size and time."),
    "quiet": ({"statistics": "quiet"}, "Replies end without their speed."),
    "wordwrap": ({"markdown": True}, "Replies are wrapped and shown as Markdown."),
    "nowordwrap": ({"markdown": False}, "Replies are shown as they are written."),
    "drafts": ({"show_drafts": True}, "Tokens are coloured by where they came from."),
    "nodrafts": ({"show_drafts": False}, "Tokens are not coloured by where they came from."),
    "history": ({"keeps_history": True}, "What you type is stored, for the Up key in later chats."),
    "nohistory": ({"keeps_history": False}, "What you type from now on is not stored."),
}
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_OLLAMAS_NAMES = {"num_predict": "max_tokens", "num_ctx": "ctx_size", "num_gpu": "gpu_layers", "num_thread": "threads"}
_TRUTHS = {"on": True, "true": True, "yes": True, "1": True, "off": False, "false": False, "no": False, "0": False}
_THINKING = ("think", "reasoning_effort")
_ASSIGNMENT = re.compile(r"(?:parameter\b\s*)?-*([^\s=]*)\s*=?\s*(.*)", re.DOTALL | re.IGNORECASE)
_STRING = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|\S+""")


def set_command(session: Session, argument: str) -> None:
    name, text = assignment(argument)
    if not name:
        show_options(session)
    elif name in SWITCHES:
        changes, said = SWITCHES[name]
        session.view = replace(session.view, **changes)
        note(said)
    elif name == "system":
        system_command(session, text)
    elif name in ("think", "nothink"):
        think_command(session, text if name == "think" else "off")
    elif name in ("format", "noformat"):
        _set_format(session, text if name == "format" else "none")
    elif name not in OPTIONS:
        close = difflib.get_close_matches(name[:100], [*OPTIONS, *SWITCHES, "system", "format"], n=1, cutoff=0.7)
        guess = f"Did you mean {close[0]}? " if close else ""
        raise InvalidInputError(f"There is no option {name[:100]}. {guess}/help set lists them.")
    else:
        if text:
            _set(session, OPTIONS[name], text)
        note(f"{name} is {_value_of(session, name)}. {'' if text else OPTIONS[name].help}".rstrip())


def assignment(argument: str) -> tuple[str, str]:
    """Our name for the option, and the value's text."""
    found = _ASSIGNMENT.fullmatch(argument)
    assert found
    name = found[1].lower().replace("-", "_")
    return _OLLAMAS_NAMES.get(name, name), found[2]


def think_command(session: Session, argument: str) -> None:
    word = argument.lower() or "on"
    if word in ("hide", "show"):
        session.view = replace(session.view, hide_thinking=word == "hide")
        note(f"Thinking is {'hidden' if word == 'hide' else 'shown'}.")
        return
    options = {name: value for name, value in session.conversation.options.items() if name not in _THINKING}
    if word in _TRUTHS:
        options["think"] = _TRUTHS[word]
    elif word in EFFORTS:
        options |= {"think": True, "reasoning_effort": word}
    elif word != "default":
        raise InvalidInputError(f"/think takes on, off, default, hide, show, or an effort: {', '.join(EFFORTS)}.")
    session.set_options(options)
    settings = session.model.settings
    state = {True: "on", False: "off", None: "as the model's template has it"}[settings.think]
    effort = f", at {settings.reasoning_effort} effort" if settings.think and settings.reasoning_effort else ""
    note(f"Thinking is {state}{effort}.")
    if not session.model.can_think:
        note(f"The template of {session.model.info.name} has no thinking, so this is for another /model.")


def system_command(session: Session, text: str) -> None:
    from localspec.hub.discover import Scan
    from localspec.hub.modelfile import modelfile_of

    model = session.model
    conversation = session.conversation
    if text := unquoted(text):
        conversation.system = None if text.lower() == "none" else text
    if conversation.system:
        note(f"System message: {conversation.system}")
    elif own := model.system or modelfile_of(model.options.model, model.info.path, Scan()).system:
        note(f"The model's own system message: {own}")
    else:
        note("There is no system message.")


def unquoted(text: str) -> str:
    """Without the triple quotes around a text of several lines."""
    inner = text.rstrip()
    return inner[3:-3].strip("\n") if len(inner) >= 6 and inner[:3] == inner[-3:] == '"""' else text


def show_options(session: Session) -> None:
    changed = session.conversation.options
    lines = [f"{name:20}{_value_of(session, name)}{' (set here)' * (name in changed)}" for name in OPTIONS]
    note("\n".join([*lines, "/set NAME VALUE changes one, and /set NAME says what it does."]))


def _set(session: Session, option: Option, text: str) -> None:
    name = option.name
    is_default = text.lower() == "default"
    if name in LOADING_OPTIONS:
        choice = session.choice
        session.load(choice.without(name) if is_default else choice.with_option(name, _parsed(option, text)))
        return
    others = {each: value for each, value in session.conversation.options.items() if each != name}
    session.set_options(others if is_default else others | {name: _parsed(option, text)})


def _parsed(option: Option, text: str) -> Any:
    kind = option.kind
    word = text.lower()
    if kind.parse is int and option.default is None and word == "none":
        return None
    if option.name == "max_tokens" and word in ("-1", "-2"):  # Ollama's for no limit
        return None
    try:
        if kind.parse is bool:
            return _TRUTHS.get(word, text)
        if kind.repeats:
            return [] if word == "none" else [_string(each) for each in _STRING.findall(text)]
        return kind.parse(text if option.name == "draft" else word)
    except ValueError:
        return text  # which the option's check refuses, saying what it takes


def _string(word: str) -> str:
    """In double quotes, \\n is a line break."""
    is_quoted = len(word) > 1 and word[0] == word[-1] and word[0] in "'\""
    if is_quoted and word[0] == '"':
        try:
            return str(json.loads(word, strict=False))
        except ValueError:
            pass
    return word[1:-1] if is_quoted else word


def _set_format(session: Session, text: str) -> None:
    if text.lower() not in ("json", "none"):
        raise InvalidInputError("/set format takes json or none. For a schema, start the chat with --json-schema FILE.")
    is_json = text.lower() == "json"
    session.set_options(session.conversation.options | {"json_schema": ANY_OBJECT if is_json else None})
    note("Each answer is a JSON object." if is_json else "Answers need not be JSON.")


def _value_of(session: Session, name: str) -> str:
    model = session.model
    info = model.info
    found = {"ctx_size": info.context_size, "threads": info.threads, "draft": info.draft_name or "none"}
    value = found.get(name, getattr(model.options if name in LOADING_OPTIONS else model.settings, name))
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return " ".join(json.dumps(each, ensure_ascii=False) for each in value) or "none"
    return "not set" if value is None else str(value)
