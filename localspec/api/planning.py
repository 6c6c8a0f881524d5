"""What will be loaded and where, worked out from the files' headers."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from localspec.api.drafts import unless_it_fails
from localspec.api.sidecars import Sidecars
from localspec.backend import fit
from localspec.backend.header import Header, read_header
from localspec.backend.heads import HeadSpec, read_draft
from localspec.data.options import MIN_CONTEXT, LoadOptions
from localspec.errors import ModelError
from localspec.hub.pair import ModelFiles

log = logging.getLogger("localspec")


class Planned(NamedTuple):
    header: Header
    draft: Header | HeadSpec | None  # which the plan may leave out
    sidecars: Sidecars
    plan: fit.Plan

    @property
    def estimated_bytes(self) -> dict[str, int]:
        return {"RAM": self.plan.ram, **self.plan.vram}


def plan_load(options: LoadOptions, models: ModelFiles, budget: fit.Budget, *, any_task: bool = True) -> Planned:
    """Raises a `ModelError` if it cannot fit."""
    header = read_header(models.target, any_task=any_task)
    sidecars = Sidecars.read(options, models)
    draft = None
    if header.task == "generate":
        with unless_it_fails(options):
            draft = read_draft(models.draft, header) if models.draft else None
    else:
        trained = header.number("context_length")
        size = min(options.ctx_size, max(trained, MIN_CONTEXT)) if options.ctx_size and trained else options.ctx_size
        options = replace(options, ctx_size=size, parallel=1, spare_sequences=0, cache_type="f16")
        sidecars = sidecars._replace(projector=None)
    if sidecars.projector and options.mmproj == "auto":
        with suppress(ModelError):
            return Planned(header, draft, sidecars, fit.plan(options, budget, header, draft, extra_ram=sidecars.ram))
        log.warning(
            "There is no room for %s beside the model, so it will not read images.", sidecars.projector.path.name
        )
        sidecars = sidecars._replace(projector=None)
    return Planned(header, draft, sidecars, fit.plan(options, budget, header, draft, extra_ram=sidecars.ram))
