"""The chat page: static files, and the policy that confines them. docs/page.md describes it."""

from localspec.server.page.files import routes

__all__ = ["routes"]
