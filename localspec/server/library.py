"""The models that the server offers, and which of them a request means. A client's name is never taken for a path."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from localspec.backend.header import Header
from localspec.data.events import Task
from localspec.data.options import LoadOptions
from localspec.data.request import Settings
from localspec.errors import InvalidInputError, LocalspecError
from localspec.hub import catalog, model_settings
from localspec.hub.discover import Found, Scan, discover, folded
from localspec.hub.model_settings import Configured, Section
from localspec.hub.names import find
from localspec.hub.pair import ModelFiles
from localspec.hub.projectors import resolve_projector
from localspec.server.offers import Offer, header_of, without_files
from localspec.server.threads import in_thread

log = logging.getLogger("localspec")

MAX_NAME_LENGTH = 512
_MAX_REMEMBERED_NAMES = 256
# Clients send fixed names that mean nothing here, and each must not cost a look through every store.
_SECONDS_BETWEEN_SCANS = 5
_KINDS: dict[Task, str] = {"generate": "chat", "embed": "embedding", "rerank": "reranking"}


class UnknownModelError(InvalidInputError):
    """Its status is 404."""


class OneModel:
    """What `serve MODEL` offers. Every name means it."""

    def __init__(self, own: Configured, files: ModelFiles) -> None:
        header, modified = header_of(files.target)
        self.default = Offer(
            name=files.name,
            header=header,
            modified=modified,
            options=own.options,
            settings=own.settings,
            system=own.system,
            projector=files.projector,
            files=files,
        )
        self._seen: set[str] | None = {"", files.name}  # None once --all has been mentioned

    @property
    def any_reads_images(self) -> bool:
        return self.default.reads_images

    async def offers(self) -> list[Offer]:
        return [self.default]

    async def pick(self, name: str, task: Task | None = None) -> Offer:
        if self._seen is not None and name not in self._seen and len(self._seen) < _MAX_REMEMBERED_NAMES:
            self._seen.add(name)
            other = await in_thread(lambda: find(name, discover()))
            is_another = other and os.path.realpath(other.path) != os.path.realpath(self.default.header.path)
            if other and is_another and self._seen is not None:
                self._seen = None
                log.warning("A request for %s is answered by %s. --all serves both.", other.name, self.default.name)
        return self.default

    def check(self, offer: Offer, task: Task | None) -> None:
        _check_task(offer, task, "Start the server with --all to offer one beside it.")


@dataclass
class _Shelf:
    """One look at the disk."""

    models: Sequence[Found] = ()
    offers: dict[Found, Offer] = field(default_factory=dict)  # the default first
    faults: dict[Found, LocalspecError] = field(default_factory=dict)
    aliases: dict[str, Found] = field(default_factory=dict)
    settings_stamp: object = None
    meanings: dict[str, Found | None] = field(default_factory=dict)  # of the names that were asked for since
    taken_at: float = field(default_factory=time.monotonic)


class AllModels:
    """What `serve --all` offers. `options.model` is the default, and must be on disk."""

    def __init__(self, options: LoadOptions, settings: Settings, given: frozenset[str]) -> None:
        self._options = options
        self._settings = settings
        self._given = given
        self._scanning = threading.Lock()
        self._headers: dict[Path, tuple[object, Header, float]] = {}
        self._sections = model_settings.read_sections()
        self._shelf = _Shelf(settings_stamp=_stamp(model_settings.settings_path()))
        scan = Scan()
        models = self._listed(scan)
        sections = model_settings.by_model(self._sections, models)
        self._shelf = self._stocked(scan, models, sections, self._shelf.settings_stamp)
        for section in self._sections:
            if not section.model_among(models):
                log.warning("%s has settings for %s, which is not here.", model_settings.settings_path(), section.model)
        for model in sections.keys() & self._shelf.faults.keys():
            log.warning("%s is not offered. %s", model.name, self._shelf.faults[model])

    @property
    def default(self) -> Offer | None:
        return next(iter(self._shelf.offers.values()), None)

    @property
    def count(self) -> int:
        return len(self._shelf.offers)

    @property
    def any_reads_images(self) -> bool:
        return any(offer.reads_images for offer in self._shelf.offers.values())

    async def offers(self) -> list[Offer]:
        await in_thread(self._scan)
        return list(self._shelf.offers.values())

    async def named(self, name: str) -> Found | None:
        """The listed model, usable or not, that has this name or alias."""
        shelf = self._shelf
        model = shelf.meanings.get(name) or self._meaning(name)
        if model:
            is_stale = not model.path.exists() or model in shelf.faults
        elif not name:
            is_stale = not shelf.offers
        else:
            is_stale = name not in shelf.meanings or time.monotonic() - shelf.taken_at > _SECONDS_BETWEEN_SCANS
        if is_stale or shelf.settings_stamp != _stamp(model_settings.settings_path()):
            await in_thread(self._scan)
            model = self._meaning(name)
        if len(self._shelf.meanings) < _MAX_REMEMBERED_NAMES:
            self._shelf.meanings[name] = model
        return model

    async def pick(self, name: str, task: Task | None = None) -> Offer:
        """`task` decides only what an unknown name means."""
        model = await self.named(name)
        shelf = self._shelf
        if model in shelf.faults:
            raise InvalidInputError(str(shelf.faults[model]))
        if model in shelf.offers:
            return shelf.offers[model]
        fitting = [offer for offer in shelf.offers.values() if task in (None, offer.task)]
        kind = _KINDS[task or "generate"]
        if not fitting:
            raise UnknownModelError(f"No {kind} model is installed. `localspec pull NAME` downloads one.")
        # One model's vectors cannot be compared with another's, so a guess would spoil the client's index.
        if task == "embed" and len(fitting) > 1 and fitting[0] is not self.default:
            names = ", ".join(offer.name for offer in fitting[:10])
            raise UnknownModelError(
                f"There is no model {name[:100]!r}, and several could be meant: {names}. Name one, or give it that "
                f"alias in {model_settings.settings_path().name}."
            )
        return fitting[0]

    def check(self, offer: Offer, task: Task | None) -> None:
        _check_task(offer, task, "Name one; `localspec list` shows them.")

    def _meaning(self, name: str) -> Found | None:
        aliases = self._shelf.aliases
        key = folded(name)
        return aliases.get(key) or aliases.get(key.removesuffix(":latest")) or find(name, self._shelf.models)

    def _scan(self) -> None:
        with self._scanning:
            stamp = _stamp(model_settings.settings_path())
            scan = Scan()
            models = self._listed(scan)
            is_edited = stamp != self._shelf.settings_stamp
            sections: dict[Found, Section] = {}
            try:
                edited = model_settings.read_sections() if is_edited else self._sections
                sections = model_settings.by_model(edited, models)
                self._sections = edited
            except InvalidInputError as error:
                if is_edited:
                    log.warning("%s The earlier settings stay.", error)
                sections = {model: each for each in self._sections if (model := each.model_among(models))}
            self._shelf = self._stocked(scan, models, sections, stamp)

    def _listed(self, scan: Scan) -> list[Found]:
        """With the default first."""
        models = scan.models()
        default = model_settings.as_found(os.fspath(self._options.model or catalog.DEFAULT_MODEL), models)
        if default not in models and not (self._options.model and os.path.isfile(default.path)):  # noqa: PTH113
            return models
        # A file from elsewhere must not take a listed model's name.
        if default not in models and any(folded(model.name) == folded(default.name) for model in models):
            default = default._replace(name=str(default.path))
        return [default, *(model for model in models if model != default)]

    def _stocked(self, scan: Scan, models: Sequence[Found], sections: dict[Found, Section], stamp: object) -> _Shelf:
        shelf = _Shelf(models, settings_stamp=stamp)
        own = model_settings.as_found(os.fspath(self._options.model), models) if self._options.model else None
        for model in models:
            section = sections.get(model, Section())
            shelf.aliases |= dict.fromkeys(map(folded, section.aliases), model)
            try:
                shelf.offers[model] = self._offer(scan, model, section, is_default=model == own)
            except LocalspecError as error:
                shelf.faults[model] = error
        ranked = sorted(shelf.offers.items(), key=lambda item: (item[0] != own, item[1].task != "generate"))
        shelf.offers = dict(ranked)
        self._headers = {model.path: self._headers[model.path] for model in shelf.offers}
        return shelf

    def _offer(self, scan: Scan, model: Found, section: Section, *, is_default: bool) -> Offer:
        stamp = _stamp(model.path)
        if model.path not in self._headers or self._headers[model.path][0] != stamp:
            self._headers[model.path] = stamp, *header_of(model.path)
        _, header, modified = self._headers[model.path]
        options = self._options if is_default else without_files(self._options)
        given = {name for name in self._given if getattr(options, name, None) == getattr(self._options, name, None)}
        # By its path, so that nothing is downloaded. Only its name leads to an Ollama model's Modelfile.
        options = replace(options, model=model.name if model.manifest else model.path)
        own = section.applied(options, self._settings, given.__contains__)
        offer = Offer(
            name=model.name,
            header=header,
            modified=modified,
            options=own.options,
            settings=own.settings,
            system=own.system,
            aliases=tuple(section.aliases),
            projector=resolve_projector(own.options.mmproj, header, scan),
        )
        earlier = self._shelf.offers.get(model)
        if earlier and earlier.loads_like(offer):
            # The same object, on which the pool notes how it loaded.
            earlier.settings = offer.settings
            earlier.aliases = offer.aliases
            return earlier
        return offer


Library = OneModel | AllModels


def _check_task(offer: Offer, task: Task | None, way_out: str) -> None:
    if task is None or task == offer.task:
        return
    refusal = {"generate": "Chat and completions are", "embed": "Embeddings are", "rerank": "Reranking is"}[task]
    article = "an" if task == "embed" else "a"
    raise InvalidInputError(
        f"{refusal} not supported by the {_KINDS[offer.task]} model {offer.name}. That takes {article} "
        f"{_KINDS[task]} model. {way_out}"
    )


def _stamp(path: Path) -> object:
    with suppress(OSError):
        state = path.stat()
        return state.st_ino, state.st_size, state.st_mtime_ns
    return None
