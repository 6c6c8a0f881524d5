import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from localspec.data.options import LoadOptions
from localspec.data.request import Settings
from localspec.errors import InvalidInputError
from localspec.hub.model_settings import KEYS, configured, read_sections

FILE = """\
version = 1

[models."my-1.5b"]
alias = ["fast", "gpt-4o"]
system = '''
Be brief,
and kind.'''
temperature = 0.1
top_k = 5
ctx_size = 512
draft = "none"
cache_type = "q8_0"
lora = ["adapter.gguf:0.5"]
"""


@pytest.fixture
def path(machine, home):
    (home / "models").mkdir(parents=True)
    (home / "models/my-1.5b.gguf").touch()
    (home / "adapter.gguf").touch()
    return home / "models.toml"


def applied(model, given=(), **options):
    return configured(LoadOptions(model=model, **options), Settings(), given.__contains__)


def test_a_model_gets_its_settings_by_its_name_its_file_or_an_alias(path):
    path.write_text(FILE)
    for name in "my-1.5b", "MY-1.5B.gguf", path.parent / "models/my-1.5b.gguf", "Fast":
        options, reply, system = applied(name)
        assert (options.ctx_size, options.draft, options.lora) == (512, "none", ((path.parent / "adapter.gguf", 0.5),))
        assert (reply.temperature, system) == (0.1, "Be brief,\nand kind.")
    assert options.model == "my-1.5b"
    assert applied("another") == (LoadOptions(model="another"), Settings(), "")


def test_a_model_that_is_elsewhere_or_yet_to_be_downloaded_gets_them_too(path, tmp_path):
    (tmp_path / "far.gguf").touch()
    names = "smollm2", "maker/model:Q4_0", str(tmp_path / "far.gguf")
    path.write_text("".join(f"[models.'{name}']\ntop_k = {at}\n" for at, name in enumerate(names)))
    assert [applied(name).settings.top_k for name in (None, *names)] == [0, 0, 1, 2]


def test_what_is_given_wins_even_at_its_default_and_the_file_wins_over_the_model(path):
    path.write_text(FILE)
    options, reply, _ = configured(LoadOptions(model="fast"), Settings().updated({"top_k": 40}), {"draft"}.__contains__)
    reply = reply.over({"temperature": 0.6, "top_p": 0.5})
    assert (options.draft, reply.top_k, reply.temperature, reply.top_p) == ("auto", 40, 0.1, 0.5)


@pytest.mark.parametrize(
    "data",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n").encode(),
        FILE.replace("ctx_size", "Ctx-Size").replace("models", "Models").replace("q8_0", "Q8_0").encode(),
        FILE.replace("version = 1", "").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "case", "no version"],
)
def test_it_is_read_as_people_save_it(path, data):
    path.write_text(FILE)
    clean = read_sections()
    path.write_bytes(data)
    assert read_sections() == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "version must be 1, not 2. A later one needs a newer"),
        ("[models.a]\ntemperatur = 1", 'models."a".temperatur is not a setting. Did you mean temperature?'),
        ("[models.a]\nnum_ctx = 1", "Did you mean ctx_size?"),
        ("[models.a]\ntemperature = 'hot'", 'models."a".temperature must be a number'),
        ("[models.a]\nctx_size = 1", 'models."a".ctx_size must be a whole number from 16'),
        ("[models.a]\ndraft = 1", 'models."a".draft must be a string'),
        ("[models.a]\nlora = [1]", 'models."a".lora must be'),
        ("[models.'my-1.5b']\nlora = 'absent.gguf'", 'models."my-1.5b".lora names'),
        ("[models.a]\nalias = ['']", 'models."a".alias must be a name'),
        ("[models.a]\nalias = 'x'\n[models.b]\nalias = 'X'", "is an alias of a too"),
        ("[models.a]\ntop_k = 1\ntop-k = 2", "top_k is given twice"),
        ("[models.my-1.5b]\ntop_k = 1", "with the quotes"),
        ("[my-model]\ntop_k = 1", '[models."NAME"]'),
        ("[models.qwen3:8b]", "line 1"),
        ("[models]\na = 1", "models.a must be a table"),
        ("[models.'my-1.5b']\n[models.'my-1.5b.gguf']", "are both my-1.5b"),
        ("a = " + "[" * 10**5, "not valid TOML"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_told_with_its_key(path, text, message):
    path.write_text(text)
    with pytest.raises(InvalidInputError) as caught:
        applied("my-1.5b")
    assert (message in str(caught.value), str(path) in str(caught.value)) == (True, True), caught.value


VALUES = (
    "1",
    "-1",
    "0.5",
    "nan",
    "true",
    "''",
    "'x'",
    '"\\u0000"',
    "[]",
    "[[]]",
    "['x', 1]",
    "{}",
    "{a = 1}",
    "2026-01-01",
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(key=st.sampled_from(KEYS), value=st.sampled_from(VALUES))
def test_any_value_is_taken_or_refused_by_its_key(path, key, value):
    path.write_text(f"[models.'my-1.5b']\n{key} = {value}")
    try:
        applied("my-1.5b")
    except InvalidInputError as error:
        assert f'models."my-1.5b".{key}' in str(error)
