"""models.toml, where a user keeps each model's aliases, system message and options. docs/several-models.md has it."""

import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from localspec.data.checks import check_text, invalid
from localspec.data.declarations import options_of
from localspec.data.options import LoadOptions, PathOrName
from localspec.data.request import Settings
from localspec.errors import InvalidInputError
from localspec.hub import catalog
from localspec.hub.discover import Found, discover, folded
from localspec.hub.names import find
from localspec.system import files

VERSION = 1
MAX_SECTIONS = 1000
MAX_ALIASES = 64
_FILE_KEYS = ("draft", "mmproj", "chat_template")
_LOADING_KEYS = (
    *_FILE_KEYS,
    *("lora", "ctx_size", "cache_type", "lookup", "kernel", "threads", "gpu_layers", "draft_gpu_layers", "n_cpu_moe"),
)
_REPLY_KEYS = (
    *(name for name, option in options_of(Settings).items() if option.has_flag and name != "logit_bias"),
    "chat_template_kwargs",
)
KEYS = ("alias", "system", *_LOADING_KEYS, *_REPLY_KEYS)
# What people write who come from Ollama or llama-server.
_OTHER_SPELLINGS = {"num_ctx": "ctx_size", "context": "ctx_size", "num_predict": "max_tokens", "adapter": "lora"}

IsGiven = Callable[[str], bool]


class Configured(NamedTuple):
    options: LoadOptions
    settings: Settings
    system: str  # for conversations that start without a system message


@dataclass(frozen=True)
class Section:
    """One model's table."""

    model: str = ""
    aliases: Sequence[str] = ()
    system: str = ""
    loading: Mapping[str, Any] = field(default_factory=dict)
    reply: Mapping[str, Any] = field(default_factory=dict)

    def applied(self, options: LoadOptions, settings: Settings, is_given: IsGiven) -> Configured:
        """An option that is given keeps its value."""
        loading = {name: value for name, value in self.loading.items() if not is_given(name)}
        paths = [(key, loading.get(key)) for key in _FILE_KEYS] + [
            ("lora", path) for path, _ in loading.get("lora", ())
        ]
        for key, path in paths:
            if isinstance(path, Path) and not os.path.isfile(path):  # noqa: PTH113
                raise _mistake(f'models."{self.model}".{key} names {path}, which is no file. Check the path.')
        reply = {name: value for name, value in self.reply.items() if name not in settings.chosen}
        return Configured(replace(options, **loading), settings.updated(reply), self.system)

    def model_among(self, models: Sequence[Found]) -> Found | None:
        return find(self.model, models) or _at(_file_or_name(self.model), models)


def settings_path() -> Path:
    return files.home() / "models.toml"


def configured(options: LoadOptions, settings: Settings, is_given: IsGiven) -> Configured:
    """For the model that the options name, which may be by an alias. Nothing is downloaded."""
    sections = read_sections()
    if not sections:
        return Configured(options, settings, "")
    typed = catalog.DEFAULT_MODEL if options.model is None else os.fspath(options.model)
    if aliased := next((each for each in sections if folded(typed) in map(folded, each.aliases)), None):
        typed = os.fspath(_file_or_name(aliased.model))
        options = replace(options, model=typed)
    models = discover()
    model = as_found(typed, models)
    section = by_model(sections, models if model in models else [model, *models]).get(model, Section())
    return section.applied(options, settings, is_given)


def as_found(typed: str, models: Sequence[Found]) -> Found:
    """What a user's own words mean: a file, a listed model, or one that is yet to be downloaded."""
    path = files.expand(typed)
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
        return _at(path, models) or Found(path.name.removesuffix(".gguf"), path, "")
    entry = catalog.find(typed)
    return find(typed, models) or (Found(entry.name, entry.path, "") if entry else Found(typed, path, ""))


def by_model(sections: Sequence[Section], models: Sequence[Found]) -> dict[Found, Section]:
    """A section that names none of the models is left out."""
    found: dict[Found, Section] = {}
    for section in sections:
        if model := section.model_among(models):
            if model in found:
                raise _mistake(f'"{found[model].model}" and "{section.model}" are both {model.name}. Join the two.')
            found[model] = section
    return found


def read_sections() -> list[Section]:
    path = settings_path()
    if not os.path.lexists(path):
        return []
    text = files.read_text(path)
    try:
        table = _with_plain_keys("", files.parse_toml(text), ("version", "models"))
    except InvalidInputError:
        raise
    except (ValueError, RecursionError) as error:
        raise _mistake(f"it is not valid TOML: {error}. A name with a colon or a slash needs quotes.") from error
    version = table.get("version", VERSION)
    if type(version) is not int or version != VERSION:
        raise _mistake(f"{invalid('version', str(VERSION), version)} A later one needs a newer localspec.")
    models = table.get("models", {})
    if not isinstance(models, dict) or len(models) > MAX_SECTIONS:
        raise _mistake(f'models must hold up to {MAX_SECTIONS:,} tables, each under a line like [models."NAME"].')
    sections = [_section(name, values) for name, values in models.items()]
    owners: dict[str, Section] = {}
    for section in sections:
        for alias in section.aliases:
            if (owner := owners.setdefault(folded(alias), section)) is not section:
                raise _mistake(f'models."{section.model}".alias: "{alias}" is an alias of {owner.model} too.')
    return sections


def _section(name: str, table: object) -> Section:
    place = f'models."{name}".'
    if not isinstance(table, dict):
        raise _mistake(f'models.{name} must be a table, under a line like [models."{name}"].')
    values = _with_plain_keys(place, table, KEYS)
    for key, value in values.items():
        try:
            values[key] = _checked(key, value)
        except InvalidInputError as error:
            raise _mistake(f"{place}{error}") from error
    return Section(
        model=name,
        aliases=values.get("alias", ()),
        system=values.get("system", ""),
        loading={key: value for key, value in values.items() if key in _LOADING_KEYS},
        reply={key: value for key, value in values.items() if key in _REPLY_KEYS},
    )


def _with_plain_keys(place: str, table: Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """Keys may be in any letter case, and spelled as the flags are."""
    values: dict[str, Any] = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key in values:
            raise _mistake(f"{place}{key} is given twice. Keep one.")
        if key not in known:
            raise _mistake(f"{place}{written[:100]} is not a setting. {_advice(key[:100], value, known)}")
        values[key] = value
    return values


def _advice(key: str, value: object, known: Sequence[str]) -> str:
    if isinstance(value, dict):
        return 'A model\'s settings follow one line, [models."NAME"], with the quotes.'
    if close := difflib.get_close_matches(_OTHER_SPELLINGS.get(key, key), known, n=1):
        return f"Did you mean {close[0]}?"
    return f"These are: {', '.join(known)}."


def _checked(key: str, value: Any) -> Any:
    if key == "alias":
        aliases = [value] if isinstance(value, str) else value
        is_a_list = isinstance(aliases, list) and len(aliases) <= MAX_ALIASES
        if not is_a_list or not all(isinstance(alias, str) and alias.strip() for alias in aliases):
            raise invalid(key, f"a name, or a list of up to {MAX_ALIASES}", value)
        return tuple(alias.strip() for alias in aliases)
    if key == "system" or key in _FILE_KEYS:
        check_text(key, value)
        if key == "system" or (key != "chat_template" and value.lower() in ("auto", "none")):
            return value if key == "system" else value.lower()
        return _file_or_name(value) if key == "draft" else _as_path(value)
    kind = options_of(LoadOptions if key in _LOADING_KEYS else Settings)[key].kind
    checked = kind.check(key, value.lower() if kind.choices and isinstance(value, str) else value)
    return tuple((_as_path(path), scale) for path, scale in checked) if key == "lora" else checked


def _as_path(name: PathOrName) -> Path:
    """A relative one starts from the folder of models.toml."""
    return settings_path().parent / files.expand(name)


def _file_or_name(name: str) -> PathOrName:
    path = _as_path(name)
    return path if os.path.isfile(path) else name  # noqa: PTH113


def _at(path: PathOrName, models: Sequence[Found]) -> Found | None:
    if not isinstance(path, Path):
        return None
    real_path = os.path.realpath(path)
    # Several of Ollama's models can share a file.
    return next((each for each in models if not each.manifest and os.path.realpath(each.path) == real_path), None)


def _mistake(problem: str) -> InvalidInputError:
    return InvalidInputError(f"In {settings_path()}, {problem}")
