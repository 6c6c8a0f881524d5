"""Finds stop strings in streamed text."""

from collections.abc import Sequence


class StopScanner:
    """Holds text back while it might be the start of a stop, so that no part of a stop is ever sent."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""

    def scan(self, piece: str) -> tuple[str, bool]:
        """The text that is now safe to send, and whether a stop ended it."""
        text = self.held + piece
        # The stop that is complete first wins, so the result does not depend on how the text is cut into pieces.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.held = ""
            return text[: min(found)[1]], True
        safe = min((_unfinished_at(text, stop) for stop in self._stops), default=len(text))
        self.held = text[safe:]
        return text[:safe], False


def _unfinished_at(text: str, stop: str) -> int:
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
