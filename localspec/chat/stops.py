"""Finds stop strings in streamed text."""

from collections.abc import Sequence


class StopScanner:
    """Holds text back while it might be the start of a stop, so that no part of a stop is ever sent."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found: str | None = None

    def scan(self, piece: str) -> tuple[str, bool]:
        """The text that is now safe to send, and whether a stop ended it."""
        text = self.held + piece
        # The stop that is complete first wins, so the result does not depend on how the text is cut into pieces.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.held = ""
            self.found = text[start:end]
            return text[:start], True
        safe = min((unfinished_at(text, stop) for stop in self._stops), default=len(text))
        self.held = text[safe:]
        return text[:safe], False


def unfinished_at(text: str, stop: str) -> int:
    """Where the text's end could be the start of the stop, or else the text's length."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
