import json
import re
import runpy
import shlex
import shutil
import subprocess
from functools import partial

import pytest

import localspec
from localspec.cli.main import cli
from localspec.hub import catalog
from tests.conftest import ROOT
from tests.features.test_python_api import CALL
from tests.support import processes
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny_embedders import write_embedder
from tests.support.tiny_models import write_model
from tests.support.tiny_vision import picture, write_vision_model

PAGES = [ROOT / "README.md", ROOT / "models/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(name):
    return (ROOT / name).read_text(encoding="utf-8")


EXAMPLES = {
    f"{page.name}-{number}": example
    for page in PAGES
    for number, example in enumerate(re.findall(r"```python\n(.*?)```", text_of(page), re.DOTALL), 1)
}
# What stands in for each model that the examples name.
MODELS = {
    "smollm2": write_model,
    "qwen3-4b": partial(write_model, script=CALL),
    "SmolVLM": write_vision_model,
    "all-MiniLM": write_embedder,
    "ms-marco": partial(write_embedder, reranks=True),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_python_example_runs(name, tmp_path, monkeypatch, capsys):
    load = localspec.load

    def load_a_stand_in(model, **options):
        (write,) = [write for start, write in MODELS.items() if model.startswith(start)]
        return load(write(tmp_path / "model.gguf"), **{"max_tokens": 100, "threads": 1, "seed": 1, **options})

    monkeypatch.setattr(localspec, "load", load_a_stand_in)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.jpg").write_bytes(picture(file_format="JPEG"))
    (tmp_path / "example.py").write_text(EXAMPLES[name], encoding="utf-8")
    runpy.run_path("example.py", run_name="__main__")
    assert capsys.readouterr().out.strip()


def commands_in(page):
    """Each `localspec` line of a shell example, with anything that is piped into it."""
    blocks = re.findall(r"```sh\n(.*?)```", text_of(page), re.DOTALL)
    return [
        shlex.split(line, comments=True)
        for block in blocks
        for line in re.findall(r"^(?:cat \S+ \| )?localspec (.*)", block, re.MULTILINE)
    ]


def stand_in_for_ollama(user, model):
    store = user / ".ollama/models"
    for path, data in {
        store / "blobs/sha256-1": model.read_bytes(),
        store / "manifests/registry.ollama.ai/library/qwen3/8b": json.dumps(
            {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:1"}]}
        ).encode(),
    }.items():
        path.parent.mkdir(parents=True)
        path.write_bytes(data)


@pytest.mark.parametrize("page", [page for page in PAGES if commands_in(page)], ids=lambda page: page.name)
def test_the_commands_run(page, machine, tiny, tiny_draft):
    stand_in_for_ollama(machine, tiny)
    shortened = {"bench": ["--seconds", 0], "audit": ["--samples", 20]}
    with stand_in_hub() as hub:
        hub.files["unsloth/Qwen3-14B-GGUF/m-Q5_K_M.gguf"] = tiny.read_bytes()
        for entry in catalog.entries():
            hub.files[f"{entry.repository}/{entry.file}"] = (tiny_draft if entry.vocabulary else tiny).read_bytes()
        environment = hub.environment | {"LOCALSPEC_MAX_TOKENS": "8", "LOCALSPEC_CTX_SIZE": "4096"}
        for words in commands_in(page):
            # These need other machines, or never end. They have tests of their own, so here they are only parsed.
            if words[0] in ("serve", "worker") or "--rpc" in words:
                cli.commands[words[0]].make_context(words[0], words[1:])
                continue
            result = processes.localspec(*words, *shortened.get(words[0], []), stdin=b"Some text", env=environment)
            assert result.returncode == 0, (words, result.stderr)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_curl_example_runs(tiny):
    (example,) = re.findall(r"^curl .*?'$", text_of("docs/server.md"), re.DOTALL | re.MULTILINE)
    with processes.serving(tiny, "--max-tokens", 5) as server:
        words = shlex.split(example.replace("\\\n", "").replace("http://127.0.0.1:8080", server.url))
        answer = subprocess.run([*words, "--noproxy", "*"], capture_output=True, check=True).stdout
    assert json.loads(answer)["usage"]["completion_tokens"] == 5


def test_what_is_derived_from_the_options_is_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "scripts/write_reference.py"))["derived_files"]().items():
        assert text_of(path) == text
    page = text_of("docs/commands.md")
    assert [name for name in cli.commands if f"<!-- help: {name} -->" not in page] == []


def test_every_public_name_is_documented():
    page = text_of("docs/python-api.md")
    assert [name for name in localspec.__all__ if f"`{name}" not in page] == []
    members = [name for name in vars(localspec.Model) if not name.startswith("_")]
    for kind in localspec.Event, localspec.Reply, localspec.Usage, localspec.Timings, localspec.ModelInfo:
        members += kind.__annotations__
    assert [name for name in [*members, *localspec.RequestOptions.__annotations__] if f"`{name}" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        assert (page.parent / path).exists()
        if not heading:
            continue
        headings = re.findall(r"^#+ (.*)", text_of(page.parent / (path or page.name)), re.MULTILINE)
        assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
