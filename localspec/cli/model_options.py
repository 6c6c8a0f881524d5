"""The options of every command that loads a model."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

import click

from localspec.cli.completion import file_names, model_names
from localspec.cli.variables import as_given
from localspec.errors import InvalidInputError
from localspec.events import ModelInfo
from localspec.options import CACHE_TYPES, KERNELS, LARGEST_DEFAULT_CONTEXT, LoadOptions
from localspec.request import DraftTokens, Settings
from localspec.terminal import printable

MODEL_HELP = (
    "MODEL is a .gguf file, a name from `list`, or org/repo[:QUANT]. Without it, LOCALSPEC_MODEL is used, or else "
    "SmolLM2-1.7B and its draft."
)
Command = TypeVar("Command", bound=Callable[..., None])


def _draft_tokens(_context: click.Context, _option: click.Parameter, value: str) -> DraftTokens:
    try:
        return "auto" if value.lower() == "auto" else int(value)
    except ValueError:
        raise click.BadParameter(f"{value!r} is neither 'auto' nor a whole number.") from None


def _logit_bias(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[int, float]:
    try:
        return {int(token): float(bias) for token, _, bias in (value.partition("=") for value in values)}
    except ValueError:
        raise click.BadParameter("write a token id and a number, as in 198=-5.") from None


def file_option(name: str, text: str, metavar: str = "FILE", **more: Any) -> Callable[[Command], Command]:
    return click.option(name, metavar=metavar, shell_complete=file_names, help=text, **more)


def _setting(name: str, metavar: str, text: str, kind: type = float) -> Any:
    default = getattr(Settings, name.removeprefix("--").replace("-", "_"))
    return click.option(name, type=kind, metavar=metavar, default=default, show_default=True, help=text)


_LOADING_OPTIONS = (
    click.argument("model", required=False, shell_complete=model_names),
    click.option(
        "--draft",
        default="auto",
        metavar="auto|none|MODEL",
        shell_complete=model_names,
        help="The draft model. auto (default) takes the catalog's, or the best on disk.",
    ),
    click.option("--lookup/--no-lookup", default=True, help="Draft from text seen before. On by default."),
    click.option(
        "--kernel",
        type=click.Choice(KERNELS, case_sensitive=False),
        default="auto",
        metavar="auto|off|NAME",
        help="Our CPU kernels: avx512, avxvnni, avx2 or neon. A named one that cannot run is an error. off runs "
        "llama.cpp's own.",
    ),
    click.option(
        "--threads", type=int, metavar="N", help="Up to 512. Default: the physical cores that the process may use."
    ),
    click.option(
        "--ctx-size",
        type=int,
        metavar="N",
        help=f"Tokens of prompt and reply, from 16. Default: the trained context, at most {LARGEST_DEFAULT_CONTEXT:,}, "
        "or less to fit in memory.",
    ),
    click.option(
        "--cache-type",
        type=click.Choice(CACHE_TYPES, case_sensitive=False),
        default="f16",
        help="The model's KV cache: f16 (default), or q8_0 for 53% of the memory at a little accuracy. It needs a "
        "head size divisible by 32.",
    ),
    click.option(
        "--gpu-layers",
        type=int,
        metavar="N",
        help="The last N layers go to the GPU, the output counting as one; -1 for all. Default: as many as fit.",
    ),
    click.option("--draft-gpu-layers", type=int, metavar="N", help="The same for the draft."),
    click.option("--rpc", default="", metavar="HOST:PORT,...", help="Spread the model over these workers too."),
    click.option("--max-ram", type=float, metavar="GB", help="The RAM to plan for. Default: what is free."),
    click.option("--max-vram", type=float, metavar="GB", help="The same for each GPU or worker."),
    file_option("--chat-template", "A Jinja template to use in place of the model's."),
)
_REQUEST_OPTIONS = (
    click.option(
        "--lookup-history/--no-lookup-history",
        default=True,
        help="Let lookup use the replies to earlier requests too, which are held in memory only. On by default.",
    ),
    click.option(
        "--draft-tokens",
        default="auto",
        metavar="auto|N",
        callback=_draft_tokens,
        help="auto (default) drafts while it pays; 0 is plain decoding; 1 to 32 force that length.",
    ),
    click.option(
        "--accept",
        default="exact",
        metavar="RULE",
        callback=lambda _context, _option, value: value.lower(),
        help="exact (default) keeps a seed's text; rejection keeps the distribution. Lossy: top-k:K, threshold:P, "
        "lenience:L, divergence:D.",
    ),
    click.option(
        "--think/--no-think",
        default=None,
        help="Turn a thinking model's thinking on or off. Default: as its template has it.",
    ),
    _setting(
        "--temperature", "T", "0 always takes the likeliest token. Applied after the next three, as in llama.cpp."
    ),
    _setting("--top-k", "K", "Sample from the K likeliest tokens; 0 for all.", int),
    _setting("--top-p", "P", "Sample from the likeliest tokens that add up to P."),
    _setting("--min-p", "P", "Leave out tokens under P times the likeliest."),
    _setting("--repeat-penalty", "X", "Divides the logits of the last 64 tokens, prompt included."),
    _setting("--presence-penalty", "X", "Subtracted from tokens already in the reply."),
    _setting("--frequency-penalty", "X", "The same, for each time they are in it."),
    click.option(
        "--logit-bias",
        multiple=True,
        metavar="ID=X",
        callback=_logit_bias,
        help="Added to a token's logit; -inf bans it. Repeatable.",
    ),
    _setting("--seed", "N", "Default: a fresh one for each reply.", int),
    _setting("--max-tokens", "N", "Default: until the model stops or the context is full.", int),
    click.option(
        "--stop",
        multiple=True,
        metavar="TEXT",
        help="End the reply before this text. Up to 64, of 1,024 characters each.",
    ),
)


def loading_options(command: Command) -> Command:
    return _with_options(command, _LOADING_OPTIONS)


def model_options(command: Command) -> Command:
    return _with_options(command, _LOADING_OPTIONS + _REQUEST_OPTIONS)


def _with_options(command: Command, options: tuple[Any, ...]) -> Command:
    for option in reversed(options):
        command = option(command)
    return command


def split_options(values: dict[str, Any]) -> tuple[LoadOptions, Settings]:
    names = {known.name for known in fields(LoadOptions)}
    try:
        loading = LoadOptions(**{name: value for name, value in values.items() if name in names})
        return loading, Settings(**{name: value for name, value in values.items() if name not in names})
    except InvalidInputError as error:
        name, _, rest = str(error).partition(" ")
        raise click.UsageError(f"{as_given(name)} {rest}" if name in values else str(error)) from error


def announce(info: ModelInfo, settings: Settings) -> None:
    click.secho(printable(describe(info, settings)), dim=True, err=True)


def describe(info: ModelInfo, settings: Settings) -> str:
    """The start-up line: what runs where, and whether the text is sure to be plain decoding's."""
    drafters = [f"{info.draft_name}{' (bridged through text)' * info.is_bridged}"] if info.draft_name else []
    drafters += ["lookup"] if info.lookup else []
    drafting = f"drafts from {' and '.join(drafters)}" if drafters and settings.draft_tokens != 0 else "no drafting"
    total, on_cpu = sum(info.layers.values()), info.layers.get("CPU", 0)
    places = [f"{total - on_cpu} of {total} layers on {info.gpu}"] if info.gpu else []
    places += [f"{info.kernel} kernels"] if info.kernel else []
    hardware = ", ".join([*places, *([f"{info.threads} thread{'s' * (info.threads > 1)}"] if on_cpu else [])])
    if settings.is_lossy:
        promise = f"LOSSY: {settings.accept} admits tokens that the model did not choose"
    elif info.rounding_caveat:
        promise = f"{info.rounding_caveat}, so batch rounding can change the wording"
    else:
        promise = f"same {'text' if settings.accept == 'exact' else 'distribution'} as plain decoding"
    return f"{info.name} | {drafting} | {hardware} | context {info.context_size:,} | {promise}"
