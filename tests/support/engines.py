"""The engine behind a `Model`, for tests that watch it through its contracts."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest

from localspec.api.loading import load_model
from localspec.backend import trial
from localspec.data.options import LoadOptions


@pytest.fixture
def engine_for(caplog):
    """Loads engines with no trial load. A drafter's failure would not show in a reply, so it fails the test."""
    with ExitStack() as resources, patch.object(trial, "_try", return_value=None):

        def load(path, **options):
            options = {"draft": None, "threads": 1, "ctx_size": 1024, "gpu_layers": 0, **options}
            return load_model(LoadOptions(model=path, **options), resources).engine

        yield load
    assert "Drafting by" not in "".join(record.message for record in caplog.get_records("call"))


def logprobs(reply):
    return [each.logprob for each in reply.logprobs]


def engine_of(model):
    with model._shared.in_use() as engine:
        return engine


def draft_model_of(engine):
    (drafter,) = [drafter for drafter in engine.drafters if drafter.runs_a_model]
    return drafter


def record_batches(backend, monkeypatch):
    """Returns a list to which the chunks of each pass are added."""
    batches = []
    forward = backend.forward

    def recorded(chunks):
        batches.append(chunks)
        return forward(chunks)

    monkeypatch.setattr(backend, "forward", recorded)
    return batches
