import functools
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from localspec.api.loading import load_model
from localspec.backend import trial
from localspec.data.options import LoadOptions
from tests.support.tiny_heads import Pair


@pytest.fixture(scope="session")
def pair_of(tmp_path_factory):
    return functools.cache(lambda kind, weights="q8_0": Pair(kind, tmp_path_factory.mktemp("pair"), weights))


@pytest.fixture
def untried():
    """Skips the trial loads, which take a second each. test_loading.py has them."""
    with patch.object(trial, "_try", return_value=None):
        yield


@pytest.fixture
def load_pair(untried, caplog):
    """Gives a `LoadedModel`. A drafter's failure would not show in a reply, so its warning fails the test."""
    with ExitStack() as resources:

        def load(pair, **options):
            defaults = {"draft": pair.head_path, "lookup": False, "ctx_size": 512, "threads": 1, "gpu_layers": 0}
            return load_model(LoadOptions(model=pair.target_path, **defaults | options), resources)

        yield load
    assert [record.message for record in caplog.get_records("call") if "Drafting by" in record.message] == []
