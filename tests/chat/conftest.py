from contextlib import ExitStack

import pytest

from tests.support.chats import chat_with
from tests.support.templates import templates


@pytest.fixture(scope="session")
def chat_for(tmp_path_factory):
    """Takes the name of one of llama.cpp's templates, or a template."""
    made = {}
    with ExitStack() as stack:

        def get(template, **options):
            key = (template, repr(options))
            if key not in made:
                source = template if "{{" in template else templates()[template]
                made[key] = stack.enter_context(chat_with(source, tmp_path_factory.mktemp("chat"), **options))
            return made[key]

        yield get
