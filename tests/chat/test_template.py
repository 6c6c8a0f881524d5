import pytest

from localspec import InvalidInputError
from localspec.chat.template import CHATML, ChatTemplate

MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": "First {{ question }}"},
    {"role": "assistant", "content": "An answer é"},
    {"role": "user", "content": "Second question"},
]


def render(source, messages=MESSAGES):
    return ChatTemplate(source, "t.jinja", "<s>", "</s>").render(messages)


def test_chatml():
    assert render(CHATML, MESSAGES[3:]) == "<|im_start|>user\nSecond question<|im_end|>\n<|im_start|>assistant\n"


def test_helpers_that_templates_expect():
    source = "{{ bos_token }}{% generation %}{{ {'b': 'é<', 'a': 1} | tojson }}{% endgeneration %}{{ eos_token }}"
    assert render(source) == '<s>{"b": "é<", "a": 1}</s>'


def test_a_template_may_append_to_a_list_and_write_a_filters_result_as_json():
    source = "{% set seen = [] %}{% set _ = seen.append(messages[0]) %}{{ seen | map(attribute='role') | tojson }}"
    assert render(source) == '["system"]'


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
