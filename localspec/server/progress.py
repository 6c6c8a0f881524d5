"""How the engine process shows that it is getting on, and how the server tells a hang from slow work."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from localspec.server.ipc import Activity

if TYPE_CHECKING:
    from localspec.engine.engine import Engine

MAX_SILENCE_SECONDS = 30
_PREPARING_SECONDS = 120
_POOLING_SECONDS = 1800  # one long input to a large model, on a slow CPU
# A step may take this many times what a full batch is expected to, and never has less than the minimum.
_STEP_FACTOR = 30
_MIN_STEP_SECONDS = 45
_MIN_LONG_STEP_SECONDS = 600  # one that may encode an image, or move gigabytes of the disk cache
_MIN_LOADING_SECONDS = 300
_MIN_LOADING_BYTES_A_SECOND = 10**6  # a slow network, to an RPC worker


class Progress:
    """The engine process's side. Any thread may ask for the `activities`."""

    def __init__(self) -> None:
        self._steps = 0
        self._stepping: Engine | None = None
        self._others: dict[str, float] = {}  # with their patience

    def note_step(self, engine: "Engine") -> None:
        self._steps += 1
        self._stepping = engine

    def note_idle(self) -> None:
        self._stepping = None

    def loading(self, paths: Sequence[Path]) -> AbstractContextManager[None]:
        size = 0
        for path in paths:
            with suppress(OSError):
                size += path.stat().st_size
        return self._doing("loading the model", _MIN_LOADING_SECONDS + size / _MIN_LOADING_BYTES_A_SECOND)

    def preparing(self, number: int) -> AbstractContextManager[None]:
        return self._doing(f"preparing request {number}", _PREPARING_SECONDS)

    def pooling(self, batch: int) -> AbstractContextManager[None]:
        return self._doing(f"embedding batch {batch}", _POOLING_SECONDS)

    def activities(self) -> dict[str, Activity]:
        activities = {name: Activity(None, patience) for name, patience in self._others.copy().items()}
        if engine := self._stepping:
            target = engine.target
            expected = engine.planner.target.seconds(target.batch_size, target.context_size)
            # A model that does not fit in memory is paged in anew for each step, which is slow but no hang.
            progress = self._steps, _bytes_read()
            is_long = engine.disk_cache or any(request.images for request in engine.scheduler.running.copy())
            minimum = _MIN_LONG_STEP_SECONDS if is_long else _MIN_STEP_SECONDS
            activities["a step"] = Activity(progress, max(_STEP_FACTOR * expected, minimum))
        return activities

    @contextmanager
    def _doing(self, name: str, patience: float) -> Iterator[None]:
        self._others[name] = patience
        try:
            yield
        finally:
            del self._others[name]


def _bytes_read() -> int:
    """From disk. Windows and macOS count pages."""
    process = psutil.Process()
    with suppress(psutil.Error, OSError, AttributeError):
        if psutil.LINUX:
            return int(process.io_counters().read_bytes)
        return int(getattr(process.memory_info(), "pageins" if psutil.MACOS else "num_page_faults"))
    return 0


class Watchdog:
    """The server's side. It counts ticks and reads no clock, so a laptop's sleep is not taken for a hang."""

    def __init__(self) -> None:
        self._silent_seconds = 0.0
        self._activities: Mapping[str, Activity] = {}
        self._stalled_seconds: dict[str, float] = {}

    def note_message(self) -> None:
        self._silent_seconds = 0

    def note_activities(self, activities: Mapping[str, Activity]) -> None:
        earlier = self._activities
        self._stalled_seconds = {
            name: self._stalled_seconds[name] if name in earlier and earlier[name].progress == activity.progress else 0
            for name, activity in activities.items()
        }
        self._activities = activities

    def tick(self, seconds: float) -> str | None:
        """For time in which the engine had work or a ping. Returns what is wrong, if it must be given up."""
        self._silent_seconds += seconds
        if self._silent_seconds > MAX_SILENCE_SECONDS:
            return f"The engine gave no sign of life for {MAX_SILENCE_SECONDS} s."
        for name, activity in self._activities.items():
            self._stalled_seconds[name] += seconds
            if self._stalled_seconds[name] > activity.patience:
                return f"The engine was stuck in {name} for {activity.patience:.0f} s."
        return None
