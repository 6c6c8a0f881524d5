"""The `localspec` command."""

import io
import os
import sys

import click

from localspec import __version__
from localspec.cli.audit import audit
from localspec.cli.bench import bench
from localspec.cli.chat import chat
from localspec.cli.completion import completion
from localspec.cli.doctor import doctor
from localspec.cli.list_models import list_models
from localspec.cli.pair import pair
from localspec.cli.prime import prime
from localspec.cli.ps import ps
from localspec.cli.pull import pull, rm
from localspec.cli.run import run
from localspec.cli.serve import serve
from localspec.cli.show import show
from localspec.cli.variables import add_variables
from localspec.cli.worker import worker
from localspec.errors import InvalidInputError, LocalspecError
from localspec.system import files
from localspec.system.terminal import printable, show_notices


@click.group(
    commands=[chat, run, serve, ps, list_models, show, pull, rm, pair, prime, bench, audit, doctor, worker, completion],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="localspec %(version)s")
def cli() -> None:
    """Run a GGUF model faster, with the same output: a small model drafts and the large one verifies."""


add_variables(cli.commands.values())


def main() -> None:
    for stream, errors in (sys.stdout, "replace"), (sys.stderr, "backslashreplace"):
        if isinstance(stream, io.TextIOWrapper):
            # Windows would write a pipe in a legacy code page.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors=errors)
    show_notices()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads would spin while the model loads
    try:
        cli(prog_name="localspec", color=False if os.environ.get("NO_COLOR") else None)
    except LocalspecError as error:
        _fail(str(error), 2 if isinstance(error, InvalidInputError) else 1)
    except MemoryError:
        _fail("Out of memory. Lower --ctx-size, or use a smaller model.", 1)
    except OSError as error:
        if not files.is_disk_full(error):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python retries the write as it exits
        _fail(f"Cannot write {error.filename or 'the output'}: {files.reason(error)}. Free some space.", 1)


def _fail(message: str, code: int) -> None:
    click.echo(f"Error: {printable(message)}", err=True)
    sys.exit(code)
