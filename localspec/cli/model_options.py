"""The options of every command that loads a model."""

import os
import shlex
import subprocess
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

import click

from localspec.cli.completion import file_names, model_names
from localspec.cli.variables import as_given, is_given
from localspec.data.declarations import Kind, Option, options_of
from localspec.data.events import ModelInfo
from localspec.data.options import LoadOptions, PathOrName
from localspec.data.request import Settings
from localspec.errors import InvalidInputError, InvalidOptionError
from localspec.system.terminal import printable

MODEL_HELP = (
    "MODEL is a .gguf file, a name from `list`, or org/repo[:QUANT]. Without it, LOCALSPEC_MODEL is used, or else "
    "SmolLM2-1.7B and its draft."
)
_COMPLETIONS: dict[str | None, Any] = {"FILE": file_names, "auto|none|MODEL": model_names}
Command = TypeVar("Command", bound=Callable[..., None])


def file_option(name: str, text: str, metavar: str = "FILE", **more: Any) -> Callable[[Command], Command]:
    return click.option(name, metavar=metavar, shell_complete=file_names, help=text, **more)


def flag_for(option: Option, **overrides: Any) -> Callable[[Command], Command]:
    kind = option.kind
    flag = option.name.replace("_", "-")
    attributes: dict[str, Any] = {"help": option.help, "metavar": option.metavar, "default": option.default}
    if kind.parse is bool:
        flag = f"{flag}/--no-{flag}"
    elif kind.choices:
        attributes["type"] = click.Choice(kind.choices, case_sensitive=False)
    elif kind.parse in (int, float):
        attributes |= {"type": kind.parse, "show_default": True}
    elif kind.parse is str:
        attributes["default"] = "" if option.default == () else option.default
        attributes["shell_complete"] = _COMPLETIONS.get(option.metavar)
    else:
        attributes["callback"] = partial(_parsed, kind)
    if kind.repeats:
        attributes["multiple"] = True
        del attributes["default"]
    return click.option(f"--{flag}", **attributes | overrides)


def _parsed(kind: Kind, _context: click.Context, _option: click.Parameter, text: Any) -> Any:
    try:
        return kind.parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


prime_option = click.option(
    "--prime-after",
    type=click.IntRange(0, 10**6),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="After this long without requests, and not on battery, do what `localspec prime` does; 0 for never.",
)


def loading_options(command: Command) -> Command:
    return click.argument("model", required=False, shell_complete=model_names)(_with_flags(command, LoadOptions))


def model_options(command: Command) -> Command:
    return loading_options(_with_flags(command, Settings))


def _with_flags(command: Command, holder: type) -> Command:
    for option in reversed(list(options_of(holder).values())):
        if option.has_flag:
            command = flag_for(option)(command)
    return command


def split_options(values: dict[str, Any]) -> tuple[LoadOptions, Settings]:
    names = {known.name for known in fields(LoadOptions)}
    try:
        loading = LoadOptions(**{name: value for name, value in values.items() if name in names})
        settings = {name: value for name, value in values.items() if name not in names}
        return loading, Settings(**settings, chosen=frozenset(filter(is_given, settings)))
    except InvalidInputError as error:
        message = str(error)
        if isinstance(error, InvalidOptionError) and error.name in values:
            message = as_given(error.name) + message.removeprefix(error.name)
        raise click.UsageError(message) from error


def command_line(*words: PathOrName | None) -> str:
    """To be pasted into a shell."""
    given = ["localspec", *(os.fspath(word) for word in words if word is not None)]
    return subprocess.list2cmdline(given) if os.name == "nt" else shlex.join(given)


def announce(info: ModelInfo, settings: Settings) -> None:
    click.secho(printable(describe(info, settings)), dim=True, err=True)


def describe(info: ModelInfo, settings: Settings) -> str:
    """The start-up line: what runs where, and whether the text is sure to be plain decoding's."""
    note = " (bridged through text)" * info.is_bridged
    if info.draft_head and info.draft_path != info.path:
        note = f" ({info.draft_head} head)"
    drafters = [f"{info.draft_name}{note}"] if info.draft_name else []
    drafters += ["lookup"] if info.lookup else []
    drafting = f"drafts from {' and '.join(drafters)}" if drafters and settings.draft_tokens != 0 else "no drafting"
    total = sum(info.layers.values())
    on_cpu = info.layers.get("CPU", 0)
    places = [f"{total - on_cpu} of {total} layers on {info.gpu}"] if info.gpu else []
    places += [f"the experts of {info.cpu_expert_layers} on the CPU"] if info.cpu_expert_layers else []
    places += [f"{info.kernel} kernels"] if info.kernel else []
    if on_cpu or info.cpu_expert_layers:
        places.append(f"{info.threads} thread{'s' * (info.threads > 1)}")
    hardware = ", ".join(places)
    if settings.is_lossy:
        promise = f"LOSSY: {settings.accept} admits tokens that the model did not choose"
    elif info.rounding_caveat:
        promise = f"{info.rounding_caveat}, so batch rounding can change the wording"
    else:
        promise = f"same {'text' if settings.accept == 'exact' else 'distribution'} as plain decoding"
    additions = [f"LoRA {path.stem}{f' at {scale:g}' * (scale != 1)}" for path, scale in info.loras]
    additions += [f"images by {info.projector_path.stem}"] if info.projector_path else []
    model = f"{info.name} ({', '.join(additions)})" if additions else info.name
    if info.task != "generate":
        return f"{model} | {info.task}s | {hardware} | context {info.context_size:,}"
    return f"{model} | {drafting} | {hardware} | context {info.context_size:,} | {promise}"
