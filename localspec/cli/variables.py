"""The LOCALSPEC_* variables, which stand in for options that are not given."""

from collections.abc import Iterable

import click
from click.core import ParameterSource

from localspec.data.declarations import options_of
from localspec.data.options import LoadOptions
from localspec.data.request import Settings

_DECLARED = (*options_of(LoadOptions).values(), *options_of(Settings).values())
_FOR_MODELS = ("model", "system", "prime_after", *(option.name for option in _DECLARED if option.has_variable))
_BY_COMMAND = {
    "serve": (*_FOR_MODELS, "host", "port", "api_key", "idle_unload"),
    "ps": ("host", "port", "api_key"),
    # A draft would turn ranking into measuring.
    "pair": tuple(name for name in _FOR_MODELS if name != "draft"),
    # The server's address must not open a worker, which has no key, to the network.
    "worker": ("threads",),
}


def add_variables(commands: Iterable[click.Command]) -> None:
    for command in commands:
        for parameter in command.params:
            if parameter.name in _BY_COMMAND.get(command.name or "", _FOR_MODELS):
                parameter.envvar = f"LOCALSPEC_{parameter.name}".upper()
                if isinstance(parameter, click.Option):
                    parameter.show_envvar = True


def is_from_a_variable(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.ENVIRONMENT


def is_given(name: str) -> bool:
    """By a flag, by llama-server's spelling of it, or by a variable."""
    sources = map(click.get_current_context().get_parameter_source, (name, f"alias_{name}"))
    return any(source in (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT) for source in sources)


def as_given(name: str) -> str:
    """For messages: the variable or the flag that the value came from."""
    return f"LOCALSPEC_{name.upper()}" if is_from_a_variable(name) else f"--{name.replace('_', '-')}"
