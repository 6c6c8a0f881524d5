"""The options that concern the server, and no one model."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str
    port: int
    api_key: str | None
    allowed_hosts: Sequence[str]
    allowed_origins: Sequence[str]
    idle_seconds: float | None
    ping_seconds: float | None
    offers_all: bool
    logs_prompts: bool
    given: frozenset[str]  # the models' options that came by a flag or a variable, and so win over models.toml
