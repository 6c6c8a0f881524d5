"""`localspec prime`."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import click

from localspec.cli.model_options import MODEL_HELP, loading_options, split_options
from localspec.errors import ModelError
from localspec.system.terminal import printable

# Each entry in a pass takes a sequence and a cell of the KV cache.
_SPARE_SEQUENCES = 55
_CONTEXT_SIZE = 256


@click.command(epilog=MODEL_HELP)
@click.option("--entries", type=click.IntRange(1), metavar="N", help="Only the first N tokens. Default: all.")
@loading_options
def prime(entries: int | None, **values: Any) -> None:
    """Work out now which tokens a model expects after each one, so that it drafts better without a draft model.

    This takes about as long as reading a prompt of that many tokens. The result is stored, and an interrupted run
    goes on where it stopped. chat and serve do the same for the common tokens while they are idle.
    """
    from tqdm import tqdm

    from localspec.api.loading import load_model

    options, _ = split_options(values)
    options = replace(options, draft=None, lookup=True, ctx_size=_CONTEXT_SIZE, spare_sequences=_SPARE_SEQUENCES)
    with ExitStack() as resources:
        model = load_model(options, resources)
        primer = model.primer
        if not primer or not primer.room:
            raise ModelError(f"{model.info.name} has recurrent layers, so it cannot be primed. It runs well without.")
        prior = primer.prior
        total = min(entries or prior.vocabulary_size, prior.vocabulary_size)
        primer.save()  # so that a store that cannot be written is found before the work
        resources.callback(primer.save)
        with tqdm(desc="Priming", total=total, initial=prior.filled, unit=" tokens", disable=None, leave=False) as bar:
            while prior.filled < total:
                primer.fill(total)
                bar.update(prior.filled - bar.n)
    click.echo(printable(f"{prior.filled:,} of {prior.vocabulary_size:,} tokens are primed, in {primer.path}"))
