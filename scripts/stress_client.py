"""The stress test's client, which speaks every protocol."""

import http.client
import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

Json = dict[str, Any]
CHAT = "/v1/chat/completions"
DEADLINE_SECONDS = 60


class StressError(Exception):
    """The server broke a promise."""


class Route(NamedTuple):
    fields: Callable[[str], Json]
    text_of: Callable[[Json], str]  # a whole answer, or one event of a stream


class Answer(NamedTuple):
    status: int  # 503 also stands for an error inside a stream
    text: str  # of the reply, or of the error


def chat(prompt: str) -> Json:
    return {"messages": [{"role": "user", "content": prompt}]}


def _choice_text(answer: Json) -> str:
    choices = answer["choices"]
    return "".join(c.get("text") or (c.get("delta") or c.get("message") or {}).get("content") or "" for c in choices)


def _response_text(answer: Json) -> str:
    if answer.get("type") == "response.output_text.delta":
        return str(answer["delta"])
    return "".join(part["text"] for item in answer.get("output", ()) for part in item["content"])


def _anthropic_text(answer: Json) -> str:
    return "".join(block.get("text", "") for block in [*answer.get("content", ()), answer.get("delta", {})])


ROUTES = {
    CHAT: Route(chat, _choice_text),
    "/v1/completions": Route(lambda prompt: {"prompt": prompt}, _choice_text),
    "/v1/responses": Route(lambda prompt: {"input": prompt}, _response_text),
    "/v1/messages": Route(chat, _anthropic_text),
    "/api/chat": Route(chat, lambda answer: answer["message"]["content"]),
    "/api/generate": Route(lambda prompt: {"prompt": prompt}, lambda answer: answer["response"]),
}


def _error_of(event: Json) -> str:
    error = event.get("response", event) if event.get("type") == "response.failed" else event
    found = error.get("error") or ""
    return str(found["message"] if isinstance(found, dict) else found)


class Client:
    """Threads may share it."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.waits: list[float] = []  # in seconds, for each answer

    @contextmanager
    def sent(self, path: str, body: bytes | None, length: int | None = None) -> Iterator[http.client.HTTPConnection]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=DEADLINE_SECONDS)) as connection:
            headers = {"Content-Length": str(length)} if length else {}
            connection.request("GET" if body is None else "POST", path, body, headers)
            yield connection

    def raw(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        start = time.monotonic()
        with self.sent(path, body) as connection:
            response = connection.getresponse()
            content = response.read()
        self.waits.append(time.monotonic() - start)
        return response.status, content

    def ask(self, path: str, body: Json) -> Answer:
        status, raw = self.raw(path, json.dumps(body).encode())
        events = [json.loads(event) for event in re.findall(rb"^(?:data: )?(\{.*)", raw, re.MULTILINE)]
        if error := "".join(map(_error_of, events)):
            is_overflow = b"context_length_exceeded" in raw  # which a stream of Responses gives as an event
            return Answer(status if status != 200 else 400 if is_overflow else 503, error)
        return Answer(status, "".join(map(ROUTES[path].text_of, events)) if status == 200 else repr(raw))

    def wait_for(self, path: str, text: bytes) -> None:
        deadline = time.monotonic() + DEADLINE_SECONDS
        while text not in (content := self.raw(path)[1]):
            if time.monotonic() > deadline:
                raise StressError(f"After {DEADLINE_SECONDS} s, {path} has no {text!r}: {content[-300:]!r}")
            time.sleep(0.1)
