import pytest

from localspec import InvalidInputError
from localspec.chat.template import CHATML, ChatTemplate
from tests.conftest import ROOT

REAL_TEMPLATES = sorted((ROOT.parent / "shared" / "templates").glob("*.jinja"))
MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": "First {{ question }}"},
    {"role": "assistant", "content": "An answer é"},
    {"role": "user", "content": "Second question"},
]


def render(source, messages=MESSAGES):
    return ChatTemplate(source, "t.jinja", "<s>", "</s>").render(messages)


@pytest.mark.skipif(not REAL_TEMPLATES, reason="the models' own templates are not in ../shared/templates")
@pytest.mark.parametrize("path", REAL_TEMPLATES, ids=lambda path: path.stem)
@pytest.mark.parametrize("messages", [MESSAGES, MESSAGES[1:], MESSAGES[3:]], ids=["system", "no system", "one turn"])
def test_real_templates_render_every_message_once(path, messages):
    prompt = render(path.read_text(encoding="utf-8"), messages)
    assert [prompt.count(message["content"]) for message in messages] == [1] * len(messages)
    turns = [prompt.index(message["content"]) for message in messages if message["role"] != "system"]
    assert turns == sorted(turns)
    assert prompt.rstrip().endswith(("assistant", "model", "[/INST]", "<|end_header_id|>", "think>", "<channel|>"))


def test_chatml():
    assert render(CHATML, MESSAGES[3:]) == "<|im_start|>user\nSecond question<|im_end|>\n<|im_start|>assistant\n"


def test_helpers_that_templates_expect():
    source = "{{ bos_token }}{% generation %}{{ {'b': 'é<', 'a': 1} | tojson }}{% endgeneration %}{{ eos_token }}"
    assert render(source) == '<s>{"b": "é<", "a": 1}</s>'


def test_a_refused_system_message_joins_the_first_user_turn():
    source = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}{{ messages[0].content }}"
    assert render(source) == "Be <brief> & kind.\n\nFirst {{ question }}"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% if %}", "t.jinja is not valid at line 2"),
        ("{{ raise_exception('roles must alternate') }}", "refuses these messages: roles must alternate"),
        ("{{ 1 / 0 }}", "t.jinja failed"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_bad_template_gets_a_message(source, message):
    with pytest.raises(InvalidInputError, match=message):
        render(source)
