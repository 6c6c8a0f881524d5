"""`localspec completion`, and what the shell is offered."""

import re

import click
from click.shell_completion import CompletionItem, get_completion_class

# Bash puts a completion on the command line as it is, so a name that would need quotes is not offered.
_PLAIN_WORD = re.compile(r"\w[\w.:/+-]*")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script that completes commands, options and model names.

    \b
    bash: add to ~/.bashrc   eval "$(localspec completion bash)"
    zsh:  add to ~/.zshrc    eval "$(localspec completion zsh)"
    fish: localspec completion fish > ~/.config/fish/completions/localspec.fish
    """
    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(context.find_root().command, {}, "localspec", "_LOCALSPEC_COMPLETE").source())


def model_names(_context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    from localspec.hub import catalog
    from localspec.hub.discover import discover

    names = [*(model.name for model in discover()), *(entry.name for entry in catalog.entries())]
    names += ["auto", "none"] if parameter.name == "draft" else []
    fitting = sorted({name for name in names if name.startswith(typed) and _PLAIN_WORD.fullmatch(name)})
    return [CompletionItem(name) for name in fitting] or file_names(_context, parameter, typed)


def file_names(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]
