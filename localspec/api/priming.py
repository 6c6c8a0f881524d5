"""Priming: working out a model's prior, by a command or while nobody is using the model."""

import logging
import time
import zlib
from collections.abc import Callable
from contextlib import suppress

import psutil

from localspec.backend.context import Context
from localspec.drafters.prior import PREFIX, Prior
from localspec.errors import LocalspecError
from localspec.hub import priors

log = logging.getLogger("localspec")

# The common tokens, which bring nearly all of the gain in English.
_MAX_IDLE_ENTRIES = 32768
_SAVE_SECONDS = 10


class Primer:
    """Its calls must take turns with the engine's steps."""

    def __init__(self, target: Context, idle_seconds: int = 0, clock: Callable[[], float] = time.monotonic) -> None:
        """With no `idle_seconds`, it does nothing when idle."""
        self.prior = Prior(target.vocabulary_size)
        self.path = priors.path_of(target.weights.header)
        if loras := [(lora.header.path.name, lora.scale) for lora in target.weights.adapters.loras]:
            self.path = self.path.with_suffix(f".{zlib.crc32(ascii(loras).encode()):08x}")
        self.prior.adopt(priors.read(self.path))
        self._target = target
        self._prefix = target.weights.vocabulary.tokenize(PREFIX)
        self._clock = clock
        self._used_at = clock()
        self._saved_at = clock()
        self._idle_seconds = idle_seconds

    @property
    def room(self) -> int:
        """How many entries one pass can add now."""
        return self._target.fan_out_room(len(self._prefix))

    def fill(self, max_entries: int) -> None:
        """Runs one pass of the target, and saves now and then."""
        start = self.prior.filled
        end = min(start + self.room, max_entries, self.prior.vocabulary_size)
        if end <= start:
            return
        for logits in self._target.fan_out(self._prefix, range(start, end)):
            self.prior.add(logits)
        if end in (max_entries, self.prior.vocabulary_size) or self._clock() > self._saved_at + _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        self._saved_at = self._clock()
        # Another process may have got further.
        if not self.prior.adopt(priors.read(self.path)):
            priors.write(self.path, self.prior.to_bytes())

    def note_use(self) -> None:
        """Any thread may call this."""
        self._used_at = self._clock()

    def seconds_until_idle(self) -> float | None:
        """None if there is nothing left to do when idle."""
        if not self._idle_seconds or self.prior.filled >= min(_MAX_IDLE_ENTRIES, self.prior.vocabulary_size):
            return None
        return max(self._used_at + self._idle_seconds - self._clock(), 0)

    def fill_if_idle(self) -> None:
        if self.seconds_until_idle() != 0:
            return
        if not self.room or _is_on_battery():
            self.note_use()
            return
        try:
            self.fill(_MAX_IDLE_ENTRIES)
        except LocalspecError as error:
            self._idle_seconds = 0
            log.warning("Priming has stopped, which costs only speed. %s", error)


def _is_on_battery() -> bool:
    with suppress(OSError, AttributeError, NotImplementedError):  # not every system can tell
        battery = psutil.sensors_battery()
        return bool(battery and battery.power_plugged is False)
    return False
