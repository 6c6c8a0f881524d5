"""The chat's commands, typed at a session in this process."""

from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

import localspec
from localspec import ContextOverflowError, InvalidInputError, ModelError
from localspec.cli.chat import repl
from localspec.cli.chat.choice import Choice
from localspec.cli.chat.commands import BY_NAME
from localspec.cli.chat.completer import ChatCompleter
from localspec.cli.chat.conversation import Conversation
from localspec.cli.chat.display import View
from localspec.cli.chat.keeping import KeptFile
from localspec.cli.chat.session import Session
from localspec.data.options import LoadOptions
from localspec.data.request import Settings
from tests.cli.test_conversation import PICTURE
from tests.conftest import ROOT
from tests.support import agent
from tests.support.tiny_embedders import write_embedder
from tests.support.tiny_models import write_model
from tests.support.tiny_vision import picture, write_vision_model

LOADING = {"threads": 1, "gpu_layers": 0, "draft": "none"}
REPLY = {"temperature": 0, "max_tokens": 8}


class Chat:
    def __init__(self, session, capsys):
        self.session = session
        self._capsys = capsys

    def type(self, *lines):
        """What is said on stderr."""
        self._capsys.readouterr()
        for line in lines:
            repl.handle(self.session, line)
            self.session.save_if_kept()
        return self._capsys.readouterr().err

    @property
    def texts(self):
        return [turn["content"] for turn in self.session.conversation.turns]


@pytest.fixture
def start(machine, capsys, tiny):
    with ExitStack() as sessions:

        def started(model=tiny, kept=None, **loading):
            loading = LOADING | loading
            choice = Choice(LoadOptions(model=model, **loading), Settings().updated(REPLY), frozenset(loading))
            session = Session(choice, kept.open() if kept else Conversation(), View(is_interactive=True), kept)
            return Chat(sessions.enter_context(closing(session)), capsys)

        yield started


@pytest.fixture
def thinker(tmp_path):
    return write_model(tmp_path / "thinker.gguf", template=agent.TEMPLATE, script=agent.SCRIPT[:4])


def answer(path, *texts, system=None, **options):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    with localspec.load(path, **LOADING, **REPLY | options) as model:
        return model.chat([{"role": "system", "content": system}] * bool(system) + turns).text


def test_a_turn_cut_in_its_thinking_stays_and_can_be_retried(start, thinker):
    chat = start(thinker)
    said = chat.type("/set max_tokens 2", "hi")
    assert "the reply ended in its thinking" in said
    assert "Your message stays" in said
    assert agent.THOUGHT in chat.session.conversation.turns[1]["reasoning_content"]
    assert chat.session.conversation.messages() == [{"role": "user", "content": "hi"}]
    chat.type("/set max_tokens default", "/retry")
    assert chat.texts == ["hi", agent.ANSWER]
    assert "The earlier reply stays" in chat.type("/set max_tokens 2", "/retry")
    assert chat.texts == ["hi", agent.ANSWER]


def test_think_reaches_the_template_and_hiding_only_hides(start, thinker):
    chat = start(thinker)
    assert agent.THOUGHT not in chat.type("/think hide", "hi")
    assert chat.session.conversation.turns[1]["reasoning_content"] == agent.THOUGHT
    sizes = []
    for line in "/think", "/think off", "/think HIGH", "/set nothink", "/think default":
        chat.type(line)
        sizes.append(chat.session.model.count_tokens("hi"))
    assert [size - sizes[0] for size in sizes] == [0, len("<think></think>"), 0, len("<think></think>"), 0]
    assert "has no thinking" in start().type("/think")


def test_set_changes_the_next_reply_and_retry_replaces_the_last(start, tiny):
    chat = start()
    assert "At temperature 0 the reply is always the same" in chat.type("hi", "/retry")
    chat.type("/set parameter temperature 1.5", "/set seed=7", "/SET --Top-K 0", "/set system Be kind.", "/retry")
    assert chat.texts == ["hi", answer(tiny, "hi", system="Be kind.", temperature=1.5, seed=7, top_k=0)]
    assert chat.texts[1] != answer(tiny, "hi")


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("/set parameter num_predict -1", "max_tokens", None),
        ("/set max_tokens none", "max_tokens", None),
        (r"""/set parameter stop "\n\n" 'a b' c""", "stop", ("\n\n", "a b", "c")),
        ("/set lookup_history off", "lookup_history", False),
        ("/set draft_tokens 3", "draft_tokens", 3),
        ("/set format json", "json_schema", {"type": "object"}),
    ],
)
def test_values_as_people_write_them(start, line, name, value):
    chat = start()
    chat.type(line)
    assert getattr(chat.session.model.settings, name) == value


def test_a_mistake_is_named_and_changes_nothing(start):
    chat = start()
    mistakes = {
        "/set temperature hot": "must be a number from 0 to 100, not 'hot'",
        "/set temperature nan": "must be a number",
        "/set temprature 1": "Did you mean temperature",
        "/set ctx_size 2": "ctx_size must be a whole number from 16",
        "/set lookup_history perhaps": "not 'perhaps'",
        "/set format xml": "takes json or none",
        "/think hard": "takes on, off",
        "/show all": "takes one of info",
        "/retry": "nothing to retry",
        "/undo": "nothing to undo",
        "/continue": "nothing to continue",
        "/undo everything": "takes nothing after it",
        "/attach": "Name a text file",
        "/attach absent.txt": "Cannot read absent.txt",
        "/rerty": "Did you mean /retry",
    }
    model = chat.session.model
    settings = model.settings
    for line, message in mistakes.items():
        with pytest.raises(InvalidInputError, match=message):
            chat.type(line)
    assert (chat.session.model, model.settings, chat.texts) == (model, settings, [])


def test_undo_takes_back_attachments_and_then_exchanges(start, tiny):
    Path("a.txt").write_text("a")
    chat = start()
    chat.type("one", "two", "/attach a.txt", "/undo", "/undo", "three")
    first = answer(tiny, "one")
    assert chat.texts == ["one", first, "three", answer(tiny, "one", first, "three")]


def test_undo_brings_back_turns_that_the_context_had_dropped(start):
    chat = start(ctx_size=256)
    assert "no longer sees the oldest 2" in chat.type("x" * 100, "y" * 100)
    chat.type("/undo")
    assert chat.session.conversation.messages()[0]["content"] == "x" * 100


def test_continue_adds_to_a_reply_that_was_cut(start, tmp_path):
    script = ["One", "Two", "Three"]
    chat = start(write_model(tmp_path / "m.gguf", script=script, added=script))
    assert "/continue goes on" in chat.type("/set max_tokens 2", "hi")
    chat.type("/continue")
    assert chat.texts == ["hi", "OneTwoThree"]


def test_a_message_that_is_too_long_leaves_no_trace_until_there_is_room(start):
    Path("long.txt").write_text("x" * 300)
    chat = start(ctx_size=256)
    chat.type("hi")
    before = chat.texts
    with pytest.raises(ContextOverflowError):
        chat.type("Read @long.txt")
    assert (chat.texts, chat.session.attachments) == (before, [])
    assert "context 512" in chat.type("/set parameter num_ctx 512", "Read @long.txt")
    assert chat.texts[:3] == [*before, f"long.txt:\n```\n{'x' * 300}\n```\n\nRead long.txt"]


@pytest.mark.parametrize("command", ["/model", "/load"])
def test_another_model_takes_the_conversation_and_the_options_but_not_the_draft(start, tiny, tiny_draft, command):
    other = write_model(Path("models/other.gguf"), seed=5)
    chat = start(draft=tiny_draft)
    said = chat.type("/set max_tokens 5", "one", f"{command} other", "two")
    first = answer(tiny, "one", max_tokens=5)
    assert chat.texts == ["one", first, "two", answer(other, "one", first, "two", max_tokens=5)]
    assert "other | drafts from lookup |" in said


def test_a_model_that_does_not_load_leaves_the_earlier_one(start, tiny):
    write_model(Path("models/future.gguf"), "unheard-of")
    write_embedder(Path("models/embedder.gguf"))
    chat = start()
    for name in "absent", "future", "embedder":
        with pytest.raises(ModelError, match=name):
            chat.type(f"/model {name}")
    chat.type("hi")
    assert chat.texts == ["hi", answer(tiny, "hi")]


def test_each_model_has_its_own_settings_unless_they_are_set_here(start, home, tiny):
    other = write_model(Path("models/other.gguf"), seed=5)
    home.mkdir(exist_ok=True)
    (home / "models.toml").write_text('[models.other]\nalias = "o"\nsystem = "Be kind."\nctx_size = 300\ntop_k = 3')
    chat = start()
    assert "context 300" in chat.type("/model o", "hi")
    assert chat.texts == ["hi", answer(other, "hi", system="Be kind.")]
    assert "context 400" in chat.type("/set ctx_size 400")
    assert "context 300" in chat.type("/set ctx_size default")
    said = chat.type(f"/model {tiny}", "/set top_k", "/system")
    assert all(text in said for text in ("context 2,048", "top_k is 40", "There is no system message"))


def test_a_model_that_reads_no_images_says_so(start, tiny):
    Path("a.gif").write_bytes(PICTURE)
    chat = start()
    with pytest.raises(InvalidInputError, match=r"does not read images, so a\.gif cannot be attached"):
        chat.type("/attach a.gif")
    assert "gets only the file's name" in chat.type("What is a.gif?")
    assert chat.texts == ["What is a.gif?", answer(tiny, "What is a.gif?")]


def test_images_reach_the_model_and_outlast_a_switch_and_a_save(start, tiny, tmp_path):
    path = write_vision_model(tmp_path / "vision/m.gguf")
    Path("a b.png").write_bytes(picture())
    chat = start(path)
    chat.type("Describe 'a b.png'")
    with localspec.load(path, **LOADING, **REPLY) as model:
        seen = model.chat([{"role": "user", "content": "Describe", "images": [picture()]}]).text
        assert chat.texts == ["Describe", seen] != ["Describe", model.chat("Describe").text]
    assert "sees only the text" in chat.type(f"/model {tiny}", "/retry", "/save chat.json", "/clear")
    assert "/model " in chat.type(f"/model {path}", "/load chat.json", "/retry")
    assert chat.texts == ["Describe", seen]


def test_a_kept_file_is_not_written_over_by_another_conversation_or_chat(start):
    Path("kept.json").touch()
    first, second = (start(kept=KeptFile(Path("kept.json"))) for _ in range(2))
    first.type("one")
    assert "now saved in kept-2.json" in second.type("two")
    assert "This one is not being saved" in first.type("/clear", "three")
    saved = {path.name: Conversation.load(path).turns[0]["content"] for path in Path().glob("*.json")}
    assert saved == {"kept.json": "one", "kept-2.json": "two"}


def test_show_and_help(start):
    chat = start()
    chat.type("hi")
    shown = {"": "Architecture  llama", "chat": "> hi", "parameters": "max_tokens          8", "template": "{% for m"}
    for topic, text in (shown | {"license": "no licence", "system": "no system message"}).items():
        assert text in chat.type(f"/show {topic}")
    assert "/set temperature T" in chat.type("/? set")
    page = (ROOT / "docs/chat.md").read_text(encoding="utf-8")
    assert [name for name in BY_NAME if f"`/{name}" not in page] == []


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("/re", ["/retry"]),
        ("/BY", ["/bye"]),
        ("/set temp", ["/set temperature"]),
        ("/set parameter top", ["/set parameter top_k", "/set parameter top_p"]),
        ("/set cache_type q", ["/set cache_type q8_0"]),
        ("/think o", ["/think on", "/think off"]),
        ("/show t", ["/show template"]),
        ("/model oth", ["/model other"]),
        ("/attach mo", ["/attach models/"]),
        ("/load my", [r"/load my\ chat.json"]),
        (r"Read @my\ c", [r"Read @my\ chat.json"]),
        ("Read my", []),
    ],
)
def test_what_tab_offers(machine, tiny, typed, offered):
    Path("models/other.gguf").write_bytes(tiny.read_bytes())
    Path("my chat.json").touch()
    found = ChatCompleter().get_completions(Document(typed), CompleteEvent())
    assert [typed[: len(typed) + each.start_position] + each.text for each in found] == offered
