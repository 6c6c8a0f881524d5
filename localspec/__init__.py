"""Exact speculative decoding for GGUF models.

The names in `__all__` are the whole public API. Every submodule is private and may change.
"""

from localspec.api.model import Model, load
from localspec.data.events import CallText, Event, Logprob, ModelInfo, Reply, Timings, ToolCall, Usage
from localspec.data.keywords import RequestOptions
from localspec.data.messages import Message
from localspec.errors import ContextOverflowError, InvalidInputError, LocalspecError, ModelError, StorageError

__version__ = "0.1.0"

__all__ = [
    "CallText",
    "ContextOverflowError",
    "Event",
    "InvalidInputError",
    "LocalspecError",
    "Logprob",
    "Message",
    "Model",
    "ModelError",
    "ModelInfo",
    "Reply",
    "RequestOptions",
    "StorageError",
    "Timings",
    "ToolCall",
    "Usage",
    "__version__",
    "load",
]
