import httpx
import openai
import pytest

from tests.support.agent import SCRIPT, TEMPLATE
from tests.support.processes import serving
from tests.support.tiny_models import write_model


@pytest.fixture(scope="package")
def server(tiny, tiny_draft):
    with (
        serving(tiny, "--draft", tiny_draft, "--gpu-layers", 0, "--temperature", 0, "--no-lookup-history") as process,
        httpx.Client(base_url=process.url) as process.http,
    ):
        yield process


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as made:
        yield made


@pytest.fixture(scope="package")
def endless(tmp_path_factory):
    """A model that would take hours to fill its context."""
    return write_model(tmp_path_factory.mktemp("endless") / "endless.gguf", context=2**20)


@pytest.fixture(scope="package")
def agent(tmp_path_factory):
    """A server whose model thinks, says a little, and calls two tools."""
    path = write_model(
        tmp_path_factory.mktemp("agent") / "agent.gguf", template=TEMPLATE, script=SCRIPT, controls=SCRIPT[:1]
    )
    with serving(path, "--gpu-layers", 0) as process:
        yield process
