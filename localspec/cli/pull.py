"""`localspec pull` and `localspec rm`."""

import click

from localspec.cli.completion import model_names
from localspec.system.terminal import printable


@click.command()
@click.argument("name", shell_complete=model_names)
def pull(name: str) -> None:
    """Download a model, and print its path.

    NAME is org/repo[:QUANT], a hub URL, or a name from `list --catalog`. Its projector for images comes too, and its
    draft: the catalog's, or a head in the same repository.
    """
    from localspec.hub.pair import pulled_files

    for path in pulled_files(name):
        click.echo(printable(str(path)))


@click.command()
@click.argument("name", shell_complete=model_names)
def rm(name: str) -> None:
    """Delete a model that localspec downloaded, with its projector, or an unfinished download."""
    from localspec.hub.remove import remove

    for path in remove(name):
        click.echo(printable(f"Deleted {path}"))
