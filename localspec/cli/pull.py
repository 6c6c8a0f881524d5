"""`localspec pull`."""

import click


@click.command()
@click.argument("name")
def pull(name: str) -> None:
    """Download a catalog model and its draft, and print their paths.

    NAME is smollm2, smollm2-360m, smollm2-135m or smollm2-135m-q4.
    """
    from localspec.hub.names import resolve, resolve_draft

    target = resolve(name)
    for path in filter(None, (target, resolve_draft("auto", name, target))):
        click.echo(path)
