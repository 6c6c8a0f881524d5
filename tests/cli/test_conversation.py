import base64
import json

import pytest

from localspec import InvalidInputError, StorageError
from localspec.cli.chat.conversation import Conversation
from localspec.data.images import MAX_IMAGES, as_image
from localspec.system import files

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
PICTURE = b"GIF89a\x01\0\x01\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;"  # one pixel
# Version 2, likewise.
SAVED_2 = """{
  "format": "localspec-chat",
  "version": 2,
  "model": "smollm2",
  "options": {"temperature": 0.2, "stop": ["."]},
  "messages": [
    {"role": "user", "content": "Café?", "images": ["PICTURE"]},
    {"role": "assistant", "content": "Oui.", "reasoning_content": "Hmm."}
  ]
}
""".replace("PICTURE", base64.b64encode(PICTURE).decode())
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
        (SAVED.replace('"version": 1', '"version": 3'), "version 3"),
        (SAVED.replace('"user"', '"robot"'), "'robot'"),
        (SAVED.replace('"Café?"', "5"), r"messages\[1\]"),
        (SAVED_2.replace("0.2", "-2"), "temperature must be"),
        (SAVED_2.replace('"temperature"', '"rpc"'), "not 'rpc'"),
        (SAVED_2.replace('"smollm2"', "7"), "model must be a string"),
        (SAVED_2.replace("R0lG", "AAAA"), r"an image in messages\[0\] is not a PNG"),
    ],
    ids=["cut", "deep", "other", "newer", "role", "content", "value", "option", "model", "image"],
)
def test_a_bad_file_gets_a_message(tmp_path, text, message):
    (tmp_path / "chat.json").write_text(text, "utf-8")
    with pytest.raises(InvalidInputError, match=message):
        Conversation.load(tmp_path / "chat.json")


def test_version_1_is_saved_again_as_version_2_with_the_same_messages(tmp_path):
    (tmp_path / "chat.json").write_text(SAVED, "utf-8")
    Conversation.load(tmp_path / "chat.json").save(tmp_path / "chat.json")
    saved = json.loads((tmp_path / "chat.json").read_text("utf-8"))
    assert saved == json.loads(SAVED) | {"version": 2, "model": None, "options": {}}


def test_version_2_keeps_images_thinking_the_model_and_options(tmp_path):
    (tmp_path / "chat.json").write_text(SAVED_2, "utf-8")
    conversation = Conversation.load(tmp_path / "chat.json")
    assert conversation.turns[0]["images"] == [as_image("image", PICTURE)]
    conversation.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text("utf-8")) == json.loads(SAVED_2)


def test_a_saved_chat_cannot_name_an_image_file(tmp_path):
    (tmp_path / "a.gif").write_bytes(PICTURE)
    message = {"role": "user", "content": "Hi", "images": [str(tmp_path / "a.gif")]}
    for version in 1, 2:
        document = {"format": "localspec-chat", "version": version, "messages": [message]}
        (tmp_path / f"{version}.json").write_text(json.dumps(document))
    assert Conversation.load(tmp_path / "1.json").turns == [{"role": "user", "content": "Hi"}]
    with pytest.raises(InvalidInputError, match="not valid base64"):
        Conversation.load(tmp_path / "2.json")


def test_a_chat_too_large_to_open_does_not_replace_one_that_opens(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 1000)
    Conversation("old").save(tmp_path / "chat.json")
    with pytest.raises(StorageError, match="would not open again"):
        Conversation("x" * 1000).save(tmp_path / "chat.json")
    assert Conversation.load(tmp_path / "chat.json").system == "old"


def test_a_chat_with_more_images_than_a_request_takes_is_saved_whole_and_fitted(tmp_path):
    conversation = Conversation()
    conversation.turns = [{"role": "user", "content": "", "images": [as_image("image", PICTURE)]}] * (MAX_IMAGES + 1)
    conversation.save(tmp_path / "chat.json")
    assert Conversation.load(tmp_path / "chat.json").turns == conversation.turns
    assert conversation.fit(len, 1000, 10) == 1


def test_whole_turns_are_dropped_oldest_first_and_the_system_message_stays():
    conversation = Conversation("system")
    conversation.turns = [{"role": ("user", "assistant")[number % 2], "content": str(number)} for number in range(11)]
    assert conversation.fit(lambda messages: 10 * len(messages), 200, 50) == 0
    assert conversation.fit(lambda messages: 10 * len(messages), 120, 20) == 6
    assert [message["content"] for message in conversation.messages()] == ["system", "6", "7", "8", "9", "10"]
