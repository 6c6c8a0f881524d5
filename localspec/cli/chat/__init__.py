"""`localspec chat`. `command` starts a `Session`, and either answers once or hands it to `repl`."""

from localspec.cli.chat.command import chat

__all__ = ["chat"]
