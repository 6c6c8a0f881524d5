"""Being killed, running out of disk, and being used for a long time."""

import gc
import shutil
from pathlib import Path

import psutil
import pytest

import localspec as api
from localspec.cli.chat.conversation import Conversation
from localspec.hub.discover import discover
from tests.support.killing import kills
from tests.support.processes import localspec
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny_checkpoint import checkpoint_files
from tests.support.tiny_models import write_model

resource = pytest.importorskip("resource")


@pytest.fixture
def hub(machine, tmp_path):
    write_model(tmp_path / "split/m-Q4_K_M.gguf", parts=12)
    with stand_in_hub() as running:
        running.files |= {f"org/split/{path.name}": path.read_bytes() for path in (tmp_path / "split").iterdir()}
        running.files |= {f"org/original/{name}": data for name, data in checkpoint_files().items()}
        yield running


def stored(home):
    return {path.name: path.read_bytes() for path in (home / "models/hub").rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["org/split", "org/original"])
def test_a_killed_pull_or_conversion_leaves_nothing_that_looks_whole_and_loses_no_download(hub, home, name):
    localspec("pull", name, env=hub.environment)
    whole = stored(home)

    def reset():
        shutil.rmtree(home, ignore_errors=True)
        hub.downloads.clear()

    imports = "from localspec.hub import convert, pull, reference"
    statement = f"pull.pull_reference(reference.parse({name!r}))"
    for _ in kills(imports, statement, ["pull.py", "client.py", "files.py", "convert.py"], reset, 8, hub.environment):
        assert stored(home).items() <= whole.items()
        held = [path for path in home.rglob("*.download") if path.is_file() and path.stat().st_size]
        hub.downloads.clear()
        assert localspec("pull", name, env=hub.environment).returncode == 0
        assert (stored(home), len(discover())) == (whole, 1)
        from_the_start = sum(download.start == 0 for download in hub.downloads)
        assert from_the_start <= sum(file.startswith(name) for file in hub.files) - len(held)


def test_a_disk_that_fills_during_a_conversion_keeps_the_download(hub, home):
    room = len(hub.files["org/original/model.safetensors"])
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))}
    result = localspec("pull", "org/original:BF16", env=hub.environment, **limit)
    assert (result.returncode, discover(), "Free some space" in result.stderr) == (1, [], True)
    hub.downloads.clear()
    assert localspec("pull", "org/original:BF16", env=hub.environment).returncode == 0
    assert hub.downloads == []


def test_a_killed_save_leaves_the_old_chat_or_the_new(tmp_path):
    path = tmp_path / "chat.json"
    found = set()
    imports = "from pathlib import Path; from localspec.cli.chat.conversation import Conversation"
    statement = f"Conversation('new' * 100_000).save(Path({str(path)!r}))"
    for _ in kills(imports, statement, ["conversation.py", "files.py"], lambda: Conversation("old").save(path), 24):
        found.add(Conversation.load(path).system)
        assert [name.name for name in tmp_path.glob("[!.]*")] == ["chat.json"]
    assert found == {"old", "new" * 100_000}


def test_a_save_onto_a_full_disk_keeps_the_old_chat(tmp_path):
    Conversation("old").save(tmp_path / "chat.json")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, before[1]))
    try:
        with pytest.raises(api.StorageError, match="Free some space"):
            Conversation("x" * 10**7).save(tmp_path / "chat.json")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [Conversation.load(path).system for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("kernel", ["auto", "off"])
def test_fifty_loads_leave_nothing_behind(tiny, tiny_draft, kernel):
    def after(loads):
        for _ in range(loads):
            with api.load(tiny, draft=tiny_draft, kernel=kernel, gpu_layers=0) as model:
                model.chat("hi", max_tokens=8, draft_tokens=2, json_schema={"type": "object"})
        gc.collect()
        process = psutil.Process()
        mapped = sum(Path(region.path) == tiny for region in process.memory_maps()) if psutil.LINUX else 0
        ours = sum(
            type(thing).__module__.startswith("localspec.")
            for thing in gc.get_objects()
            if isinstance(type(thing).__module__, str)
        )
        return process.memory_info().rss, (process.num_fds(), process.num_threads(), mapped, ours)

    (size, handles) = after(10)
    (later_size, later_handles) = after(50)
    assert later_handles == handles
    assert later_size - size < 20 * tiny.stat().st_size  # one leak a load would be fifty
