import pytest

from localspec import InvalidInputError
from localspec.cli.conversation import Conversation

# Version 1 of the saved form. Every later release must open it.
SAVED = """{
  "format": "localspec-chat",
  "version": 1,
  "messages": [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": "Café?"},
    {"role": "assistant", "content": "Oui.\\nBien sûr."}
  ]
}
"""
MESSAGES = [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": "Café?"},
    {"role": "assistant", "content": "Oui.\nBien sûr."},
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_chat_opens_and_survives_saving_again(tmp_path, encoding):
    (tmp_path / "chat.json").write_text("\n" + SAVED.replace('"user"', '"User"'), encoding, newline="\r\n")
    Conversation.load(tmp_path / "chat.json").save(tmp_path / "again.json")
    assert Conversation.load(tmp_path / "again.json").messages() == MESSAGES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SAVED[:60], "is not a chat"),
        ("[" * 100_000, "is not a chat"),
        ("[]", 'no "format"'),
        (SAVED.replace('"version": 1', '"version": 2'), "version 2"),
        (SAVED.replace('"user"', '"robot"'), "'robot'"),
        (SAVED.replace('"Café?"', "5"), r"messages\[1\]"),
    ],
    ids=["cut", "deep", "other", "newer", "role", "content"],
)
def test_a_bad_file_gets_a_message(tmp_path, text, message):
    (tmp_path / "chat.json").write_text(text, "utf-8")
    with pytest.raises(InvalidInputError, match=message):
        Conversation.load(tmp_path / "chat.json")


def test_whole_turns_are_dropped_oldest_first_and_the_system_message_stays():
    conversation = Conversation("system")
    for number in range(11):
        conversation.add(("user", "assistant")[number % 2], str(number))
    assert conversation.fit(lambda messages: 10 * len(messages), 200, 50) == 0
    assert conversation.fit(lambda messages: 10 * len(messages), 120, 20) == 6
    assert [message["content"] for message in conversation.messages()] == ["system", "6", "7", "8", "9", "10"]
