"""The engine behind a `Model`, for tests that watch it through its contracts."""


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
