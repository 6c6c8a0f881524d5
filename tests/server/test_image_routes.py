import base64
import json

import pytest

from localspec.data.images import IMAGE_PLACE, MAX_IMAGES, as_image
from localspec.data.request import Settings
from localspec.server.body import MAX_BODY_BYTES
from localspec.server.protocols import anthropic, ollama, openai, responses
from tests.server.stores import serving_from
from tests.support.chats import assistant, user
from tests.support.tiny_vision import picture, write_vision_model

PICTURES = [base64.b64encode(picture(seed)).decode() for seed in range(2)]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    home = tmp_path_factory.mktemp("seeing")
    write_vision_model(home / "models/seeing.gguf")
    with serving_from(home, "--all", "--max-tokens", 12) as server:
        yield server


def as_url(data):
    return data if "://" in data else f"data:image/png;base64,{data}"


def with_text(image, kind="text"):
    return [user([image, {"type": kind, "text": "What?"}])]


BODIES = {
    "/v1/chat/completions": lambda data: {
        "messages": with_text({"type": "image_url", "image_url": {"url": as_url(data)}})
    },
    "/v1/responses": lambda data: {
        "input": with_text({"type": "input_image", "image_url": as_url(data)}, "input_text")
    },
    "/v1/messages": lambda data: {"messages": with_text({"type": "image", "source": {"type": "base64", "data": data}})},
    "/api/chat": lambda data: {"messages": [user("What?") | {"images": [data]}], "stream": False},
    "/api/generate": lambda data: {"prompt": "What?", "images": [data], "stream": False},
}
TEXT_OF = {
    "/v1/chat/completions": lambda reply: reply["choices"][0]["message"]["content"],
    "/v1/responses": lambda reply: reply["output"][0]["content"][0]["text"],
    "/v1/messages": lambda reply: reply["content"][0]["text"],
    "/api/chat": lambda reply: reply["message"]["content"],
    "/api/generate": lambda reply: reply["response"],
}


def test_every_protocol_sees_the_same_and_another_image_gives_another_text(seeing):
    assert "vision" in seeing.ollama.show("seeing").capabilities  # before it is loaded
    first, second = (
        {TEXT_OF[path](seeing.http.post(path, json=body(data)).json()) for path, body in BODIES.items()}
        for data in PICTURES
    )
    assert (len(first), len(second), first == second) == (1, 1, False)
    assert seeing.http.get("/props").json()["modalities"]["vision"] is True


def test_an_image_counts_as_its_tokens(seeing):
    body = BODIES["/v1/messages"](PICTURES[0])
    counted = seeing.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    assert counted == seeing.http.post("/v1/messages", json=body).json()["usage"]["input_tokens"]
    assert (
        counted
        > seeing.http.post("/v1/messages/count_tokens", json={"messages": [user("What?")]}).json()["input_tokens"]
    )


@pytest.mark.parametrize("path", BODIES)
def test_only_an_images_own_data_is_taken(seeing, path, tmp_path):
    file = tmp_path / "a.png"
    file.write_bytes(picture())
    for data, message in (
        (f"{seeing.url}/page/a.png", "fetches none"),
        (file.as_uri(), "fetches none"),
        (str(file), "not valid base64"),
        ("QUJD", "not a PNG"),
    ):
        response = seeing.http.post(path, json=BODIES[path](data))
        assert (response.status_code, message in response.text) == (400, True)


def prompt_of(translation, body, reads_images=True):
    return translation(body, Settings(), "name", reads_images).requests[0].prompt


@pytest.mark.parametrize("reads_images", [True, False])
@pytest.mark.parametrize(
    "translation", [openai.ChatCompletion, responses.Responses, anthropic.Messages, ollama.Chat, ollama.Generate]
)
def test_no_field_of_a_clients_is_read_as_a_path(translation, reads_images, tmp_path):
    file = tmp_path / "a.png"
    file.write_bytes(picture())
    messages = [user("Look.") | {"images": [str(file)]}, assistant("No.") | {"images": [str(file)]}, user("Again.")]
    body = {"messages": messages, "input": messages, "prompt": "Again.", "context": list(json.dumps(messages).encode())}
    prompt = prompt_of(translation, body, reads_images)
    assert ("Look." in prompt[0]["content"], [message for message in prompt if "images" in message]) == (True, [])


def test_images_keep_their_places_in_results_too_and_a_bad_one_in_the_history_leaves_a_note():
    first, second, bad = ({"type": "image", "source": {"data": data}} for data in [*PICTURES, "QUJD"])
    text = {"type": "text", "text": "or"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text, second]}
    messages = [user([first, text, second, text, bad]), assistant([first]), user([result])]
    question, answer, outcome = prompt_of(anthropic.Messages, {"messages": messages})
    assert question["content"] == f"{IMAGE_PLACE}or{IMAGE_PLACE}or\n[image: left out, as its data could not be read]"
    assert (question["images"], "images" in answer) == (
        [as_image("image", picture(0)), as_image("image", picture(1))],
        False,
    )
    assert (outcome["role"], outcome["images"]) == ("tool", [as_image("image", picture(1))])
    output = {
        "type": "function_call_output",
        "call_id": "1",
        "output": [{"type": "input_image", "image_url": PICTURES[0]}],
    }
    assert prompt_of(responses.Responses, {"input": [output]})[0]["images"] == [as_image("image", picture(0))]


def test_the_limits(seeing):
    many = seeing.http.post("/api/generate", json={"prompt": "a", "images": PICTURES[:1] * (MAX_IMAGES + 1)})
    assert (many.status_code, "limit of 64 images" in many.text) == (400, True)
    padded = base64.b64encode(picture() + bytes(MAX_BODY_BYTES)).decode()
    assert seeing.http.post("/api/generate", json=BODIES["/api/generate"](padded)).status_code == 200


def test_a_model_without_a_projector_names_the_way_out(server):
    for path, body in BODIES.items():
        response = server.http.post(path, json=body(PICTURES[0]))
        assert (response.status_code, "--mmproj" in response.text) == (400, True)
