from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from localspec.hub import catalog
from localspec.hub.convert import SOURCE_FILES


@pytest.fixture(scope="session")
def checkpoint():
    """The folder of SmolLM2-135M's original files."""
    paths = [hf_hub_download(catalog.find("smollm2-135m").source, name) for name in SOURCE_FILES]
    return Path(paths[0]).parent
