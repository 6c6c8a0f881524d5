"""The errors that localspec raises. Each message names the cause and the way out.

Code tells errors apart by their class or `kind`, never by their text. Only the first five are public.
"""

from typing import ClassVar, Literal

Kind = Literal["failure", "invalid_input", "context_overflow", "model", "storage", "busy", "unavailable"]


class LocalspecError(Exception):
    """The base of every error below."""

    kind: ClassVar[Kind] = "failure"


class InvalidInputError(LocalspecError, ValueError):
    """An option, a request or a text file is not valid."""

    kind: ClassVar[Kind] = "invalid_input"


class ContextOverflowError(InvalidInputError):
    """The prompt leaves no room for a reply."""

    kind = "context_overflow"


class ModelError(LocalspecError):
    """A model cannot be found, fetched, loaded or run."""

    kind: ClassVar[Kind] = "model"


class StorageError(LocalspecError):
    """A file cannot be written."""

    kind = "storage"


class InvalidOptionError(InvalidInputError):
    """Its message starts with the option's name, which the command line spells in its own way."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class BadFileError(ModelError):
    """A model's file is unusable. `problem` is the cause alone, for a list of files."""

    def __init__(self, message: str, problem: str = "") -> None:
        super().__init__(message)
        self.problem = problem


class PassError(ModelError):
    """A pass of a model failed, through no fault of a request."""


class FileChangedError(ModelError):
    """A loaded model's file was written to."""

    kind = "unavailable"


class UnavailableError(LocalspecError):
    """The engine is not running just now."""

    kind = "unavailable"


class BusyError(LocalspecError):
    """Too many requests are open."""

    kind = "busy"
