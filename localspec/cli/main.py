"""The `localspec` command."""

import io
import logging
import os
import sys

import click

from localspec import __version__, files
from localspec.cli.audit import audit
from localspec.cli.bench import bench
from localspec.cli.chat import chat
from localspec.cli.doctor import doctor
from localspec.cli.list_models import list_models
from localspec.cli.pair import pair
from localspec.cli.pull import pull, rm
from localspec.cli.serve import serve
from localspec.cli.terminal_text import printable
from localspec.cli.worker import worker
from localspec.errors import InvalidInputError, LocalspecError


@click.group(
    commands=[chat, serve, list_models, pull, rm, pair, bench, audit, doctor, worker],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="localspec %(version)s")
def cli() -> None:
    """Run a GGUF model faster, with the same output: a small model drafts and the large one verifies."""


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(printable(record.getMessage()), err=True)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows would write a pipe in a legacy code page.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    log = logging.getLogger("localspec")
    log.addHandler(_NoticeHandler())
    log.setLevel(logging.INFO)
    try:
        cli(prog_name="localspec")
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
