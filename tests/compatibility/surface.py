"""Describes what a user can rely on, as plain facts. A release's facts must stay true of every later one."""

import dataclasses
import inspect
import typing

import click

import localspec
from localspec.cli.main import cli


def python_facts():
    facts = set()
    for name in localspec.__all__:
        value = getattr(localspec, name)
        facts.add(f"name {name}")
        if inspect.isfunction(value):
            facts |= _signature_facts(name, value)
        elif inspect.isclass(value):
            facts |= _class_facts(name, value)
    return facts


def required_arguments():
    """Unlike the other facts, these may only become fewer."""
    return {fact for fact in python_facts() | command_facts() if fact.endswith(" is required")}


def _class_facts(name, kind):
    facts = {f"{name} derives from {base.__name__}" for base in kind.__mro__[1:] if not base.__name__.startswith("_")}
    if typing.is_typeddict(kind):
        facts |= {f"{name} has the key {key}" for key in kind.__annotations__}
        return facts | {f"{name}[{key}] is required" for key in kind.__required_keys__}
    if dataclasses.is_dataclass(kind):
        facts |= _signature_facts(name, kind)
    facts |= {f"{name} has {member}" for member in inspect.get_annotations(kind)}
    for member, value in vars(kind).items():
        if member.startswith("_") and member not in ("__enter__", "__exit__"):
            continue
        facts.add(f"{name} has {member}")
        if inspect.isfunction(value):
            facts |= _signature_facts(f"{name}.{member}", value)
    return facts


def _signature_facts(name, function):
    facts = set()
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            facts.add(f"{name} takes {parameter.kind.description} arguments")
            continue
        subject = f"{name}({parameter.name})"
        facts.add(f"{subject} is taken")
        if parameter.kind != parameter.KEYWORD_ONLY:
            facts.add(f"{subject} is at position {index}")
        if parameter.default is parameter.empty:
            facts.add(f"{subject} is required")
        else:
            facts.add(f"{subject} defaults to {parameter.default!r}")
    return facts


def command_facts():
    facts = set()
    for name, command in {"localspec": cli, **cli.commands}.items():
        facts.add(f"command {name}")
        arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
        for parameter in command.params:
            if parameter in arguments:
                spellings = [f"argument {arguments.index(parameter)}"]
            else:
                spellings = [*parameter.opts, *parameter.secondary_opts]
            for spelling in spellings:
                facts |= {f"{name} {spelling} {fact}" for fact in _parameter_facts(parameter)}
    return facts


def _parameter_facts(parameter):
    info = parameter.to_info_dict()
    yield "is a switch" if info.get("is_flag") else f"takes {info['type']['name']}"
    for choice in info["type"].get("choices", ()):
        yield f"may be {choice}"
    if info["multiple"]:
        yield "repeats"
    if info["required"]:
        yield "is required"
    if info["envvar"]:
        yield f"reads {info['envvar']}"
    if info["default"] is not None:
        yield f"defaults to {info['default']!r}"
