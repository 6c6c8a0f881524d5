"""What each release offered and stored still works. The files under releases/ are never edited."""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from localspec.backend.native import llama
from localspec.kernels import choice, self_test
from tests.cli.test_repl import chatting
from tests.compatibility import outputs, routes, surface
from tests.support.processes import localspec

RELEASES = sorted((Path(__file__).parent / "releases").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def recorded(release, name):
    facts = set((release / name).read_text(encoding="utf-8").splitlines())
    assert facts
    return facts


def broken(release, name, facts):
    return sorted(fact for fact in recorded(release, name) - facts if not fact.endswith(" is required"))


def test_python_names_and_signatures(release):
    assert broken(release, "python.txt", surface.python_facts()) == []


def test_commands_flags_and_variables(release):
    assert broken(release, "commands.txt", surface.command_facts()) == []


def test_nothing_old_has_a_new_required_argument(release):
    facts = recorded(release, "python.txt") | recorded(release, "commands.txt")

    def owner(fact):
        return fact.replace("[", "(").partition("(")[0].split()[0]

    old_owners = set(map(owner, facts))
    assert [fact for fact in surface.required_arguments() - facts if owner(fact) in old_owners] == []


def test_routes_and_their_fields(release, tmp_path):
    assert broken(release, "routes.txt", routes.route_facts(tmp_path)) == []


def test_a_seed_samples_the_same_tokens(release):
    assert broken(release, "sampling.txt", outputs.sampling_facts()) == []


@pytest.fixture
def store(release, machine, home, tiny):
    for name in recorded(release, "models.txt"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tiny, home / name)
    for name in "history", "pairs.json", "kernel-timing.json":
        shutil.copy(release / name, home)
    return home


def test_json_output(release, store, tiny, tiny_draft):
    assert broken(release, "json.txt", outputs.json_facts(tiny, tiny_draft)) == []


@pytest.mark.parametrize("name", ["maker/tiny-GGUF", "maker/tiny-GGUF:Q4_K_M", "smollm2-135m"])
def test_stored_models_run_by_name(store, name):
    report = json.loads(localspec("doctor", name, "--json", env={"HF_HUB_OFFLINE": "1"}).stdout)
    assert store in Path(report["model"]).parents


def test_a_measured_pair_is_remembered(release, store, tiny, tiny_draft):
    (drafts,) = json.loads((release / "pairs.json").read_text())["targets"].values()
    shutil.copy(tiny_draft, "models")
    ranked = json.loads(localspec("pair", tiny, "--json").stdout)
    assert [row["speed_up"] for row in ranked if row["name"] == "tiny-draft"] == list(drafts.values())


def test_a_saved_chat_and_the_history_open_whole(release, store, tiny, tmp_path):
    shutil.copy(release / "chat.json", tmp_path / "old.json")
    with chatting(tmp_path, tiny) as terminal:
        terminal.type("\x1b[A\r", "Saved ")  # the history's last line is /save
        terminal.type("/load old.json\r", "Loaded 2 messages")
        assert terminal.saved() == json.loads((release / "chat.json").read_text(encoding="utf-8"))["messages"]


def test_a_kernel_timing_is_not_repeated(release, store, monkeypatch):
    timing = json.loads((release / "kernel-timing.json").read_text())
    built = SimpleNamespace(stat=lambda: SimpleNamespace(st_mtime=timing["built"]))
    library = SimpleNamespace(path=built, can_run=lambda isa: isa.decode() in timing["candidates"])
    monkeypatch.setattr(choice, "_TIMED", ())
    monkeypatch.setattr(self_test, "check", lambda *_: None)
    monkeypatch.delattr(self_test, "time_product")
    assert choice.choose(library, "auto") == timing["fastest"]


def test_a_version_1_mark_spares_the_trial(home, tiny, monkeypatch):
    """A mark is named after its file's path and times, so it cannot be recorded."""
    import localspec

    state = tiny.stat()
    identity = (1, llama.__version__, os.path.realpath(tiny), [(state.st_size, state.st_mtime_ns, state.st_ctime_ns)])
    (home / "tried").mkdir(parents=True)
    (home / "tried" / hashlib.sha256(repr(identity).encode()).hexdigest()[:32]).touch()
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("the file was tried again"))
    localspec.load(tiny, draft=None, gpu_layers=0).close()
