"""`localspec pull` and `localspec rm`."""

import click

from localspec.cli.completion import model_names
from localspec.data.options import LoadOptions
from localspec.system.terminal import printable


@click.command()
@click.argument("name", shell_complete=model_names)
def pull(name: str) -> None:
    """Download a model, and print its path.

    NAME is org/repo[:QUANT], a hub URL, or a name from `list --catalog`, which brings its draft too.
    """
    from localspec.hub.pair import model_files

    for path in filter(None, model_files(LoadOptions(model=name))):
        click.echo(printable(str(path)))


@click.command()
@click.argument("name", shell_complete=model_names)
def rm(name: str) -> None:
    """Delete a model that localspec downloaded, or an unfinished download."""
    from localspec.hub.remove import remove

    for path in remove(name):
        click.echo(printable(f"Deleted {path}"))
