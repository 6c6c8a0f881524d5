"""The errors that localspec raises. Each message names the cause and the way out."""


class LocalspecError(Exception):
    """The base of every error below."""


class InvalidInputError(LocalspecError, ValueError):
    """An option, a request or a text file is not valid."""


class ContextOverflowError(InvalidInputError):
    """The prompt leaves no room for a reply."""


class ModelError(LocalspecError):
    """A model cannot be found, fetched, loaded or run."""


class StorageError(LocalspecError):
    """A file cannot be written."""
