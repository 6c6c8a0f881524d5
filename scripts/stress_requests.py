"""What the stress test's clients send, and what they must get."""

import json
import random
import re
import time
from collections import Counter
from typing import NamedTuple

from stress_client import CHAT, DEADLINE_SECONDS, ROUTES, Answer, Client, Json, StressError, chat

CONTEXT = 512
_REPLY_TOKENS = 12
_CASES_PER_ROUTE = 6
_RETRY_SECONDS = 0.5
_KINDS = {"reply": 12, "grammar": 1, "hang-up": 3, "bad body": 3, "other route": 1}
_BAD_VALUES = [None, -5, 1e99, "x", "\ud800", [], [[]], {}, {"type": 1}, [{"role": 5}], True]
_WORDS = ("river", "stone", "lamp", "orange", "violin", "harbour", "winter", "engine", "garden", "mirror", "falcon")
_OTHER_ROUTES = ("/health", "/v1/models", "/props", "/metrics", "/api/tags", "/api/ps", "/", "/absent")
_QUESTION = {**chat("What is the capital of France?"), "temperature": 0, "max_tokens": _REPLY_TOKENS}


class Case(NamedTuple):
    path: str
    body: Json
    plain: Answer  # what it gets alone, with no draft


def _rule_chain(length: int) -> str:
    links = "".join(f'r{at} ::= "a" r{at + 1}\n' for at in range(length))
    return f'root ::= r0\n{links}r{length} ::= "a"'


def _reference_chain(length: int) -> Json:
    links = {f"d{at}": {"type": "array", "items": {"$ref": f"#/$defs/d{at + 1}"}} for at in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "integer"}}}


def _optional_properties(count: int) -> Json:
    return {"type": "object", "properties": {f"p{at}": {"type": "integer"} for at in range(count)}}


def _hard_grammars(client: Client) -> list[tuple[Json, int, str]]:
    """Each with its right status, and a pattern for the start of its text."""
    (letter,) = json.loads(client.raw("/tokenize", b'{"content": "z"}')[1])["tokens"]
    words = " | ".join(f'"w{at}"' for at in range(2100))
    wide_choice = {
        "grammar": f'root ::= "The capital of France is" (" Paris." | " zq zq: " ({words}))',
        "prediction": {"type": "content", "content": "The capital of France is zq zq: w7"},
        "max_tokens": 50,
    }
    return [
        ({"json_schema": _reference_chain(2000)}, 200, r"\["),
        ({"json_schema": _reference_chain(3000)}, 400, ".* limit of"),
        ({"grammar": _rule_chain(3400), "n": 4}, 200, "a+$"),
        (wide_choice, 200, r"The capital of France is (Paris\.|zq zq: w\d+)$"),
        ({"grammar": 'root ::= "n" ([0-9]+)?'}, 200, r"n\d*$"),
        ({"json_schema": _optional_properties(500)}, 200, "{"),
        ({"grammar": 'root ::= "z"', "logit_bias": {letter: -100}}, 400, "(?!.*damaged).*logit_bias"),
    ]


def uncached(body: Json, number: int) -> Json:
    """The same grammar in other words, so that it is compiled again."""
    if "grammar" in body:
        return {**body, "grammar": f"{body['grammar']}\n# {number}"}
    if "json_schema" in body:
        return {**body, "json_schema": {**body["json_schema"], "title": str(number)}}
    return body


class Traffic:
    """A request's number decides what it is. Threads may share this."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._replies = self._ordinary_cases()
        self._grammars = self._grammar_cases()
        self.true_errors = ""  # a pattern for the 503s that an injected fault explains just now
        self.retried: set[int] = set()
        self._kinds: list[str] = []

    @property
    def kinds(self) -> Counter[str]:
        return Counter(self._kinds)

    def send(self, number: int) -> None:
        rng = random.Random(number)
        (kind,) = rng.choices(list(_KINDS), list(_KINDS.values()))
        path, body, plain = rng.choice(self._grammars if kind == "grammar" else self._replies)
        body = uncached(body, number)
        body = {**body, "stream": rng.random() < 0.5, "draft_tokens": rng.choice(["auto", "auto", 0, 4])}
        self._kinds.append(kind)
        if kind in ("reply", "grammar"):
            self._expect(number, path, body, plain)
        elif kind == "hang-up":
            self._hang_up(rng, path, body)
        elif kind == "bad body":
            self._expect_no_failure(path, _spoiled(rng, body))
        else:
            self._expect_no_failure(rng.choice(_OTHER_ROUTES), None)

    def hard_grammars(self) -> list[Json]:
        return [case.body for case in self._grammars]

    def slow_to_prepare(self) -> list[Json]:
        """Bodies for chat completions: the hard grammars, and requests at the limits of size."""
        tools = [
            {"type": "function", "function": {"name": f"t{at}", "parameters": _optional_properties(8)}}
            for at in range(512)
        ]
        large = [
            {"prediction": {"type": "content", "content": "a " * 7_500_000 + "🦜"}},
            {"messages": [{"role": ("user", "assistant")[at % 2], "content": "hi"} for at in range(99_999)]},
            {"tools": tools, "tool_choice": "required"},
            {"json_schema": {"items": {"enum": [f"word {at}" for at in range(20_000)]}}},
            {"grammar": f"start: %json {json.dumps(_reference_chain(12_000))}"},
        ]
        bodies = [*self.hard_grammars(), *(_QUESTION | fields for fields in large)]
        return [body | {"max_tokens": 1} for body in bodies]

    def _expect(self, number: int, path: str, body: Json, plain: Answer) -> None:
        """After a true error it tries again, as the makers' clients do."""
        deadline = time.monotonic() + 2 * DEADLINE_SECONDS
        while self._is_explained(answer := self._client.ask(path, body)) and time.monotonic() < deadline:
            self.retried.add(number)
            time.sleep(_RETRY_SECONDS)
        # An error that is found in a reply's course comes inside a stream.
        is_same_error = plain.status != 200 and answer == (503, plain.text) and body["stream"]
        if answer != plain and not is_same_error:
            raise StressError(f"{path}: request {number} got {answer} for {plain}")

    def _expect_no_failure(self, path: str, body: bytes | None) -> None:
        status, content = self._client.raw(path, body)
        if status >= 500 and not self._is_explained(Answer(status, content.decode())):
            raise StressError(f"{path}: status {status}, {content[:200]!r}, for {(body or b'')[:200]!r}")

    def _is_explained(self, answer: Answer) -> bool:
        return answer.status == 503 and bool(self.true_errors and re.search(self.true_errors, answer.text))

    def _hang_up(self, rng: random.Random, path: str, body: Json) -> None:
        """In the middle of the body, while it waits, or during a long reply."""
        raw = json.dumps({**body, "max_tokens": CONTEXT}).encode()
        with self._client.sent(path, raw[:-9] if rng.random() < 0.2 else raw, len(raw)):
            time.sleep(rng.choice([0, 0.02, 0.5]))

    def _ask_plainly(self, path: str, body: Json) -> Case:
        return Case(path, body, self._client.ask(path, {**body, "stream": False, "draft_tokens": 0}))

    def _ordinary_cases(self) -> list[Case]:
        """Of each route's prompts, one nearly fills the context and one overflows it."""
        rng = random.Random(0)
        cases: list[Case] = []
        for path, route in ROUTES.items():
            for number in range(_CASES_PER_ROUTE):
                start = " ".join(rng.choices(_WORDS, k=4))
                body = {"temperature": 1, "seed": len(cases), "max_tokens": _REPLY_TOKENS}
                lengths = range(CONTEXT, 0, -4) if number == 0 else [2 * CONTEXT if number == 1 else 0]
                for length in lengths:
                    case = self._ask_plainly(path, body | route.fields(start + " a" * length))
                    if case.plain.status == 200:
                        break
                cases.append(case)
        if len(texts := {case.plain.text for case in cases}) < len(cases) / 3:
            raise StressError(f"This model gave only {len(texts)} different replies, so a mix-up could go unseen.")
        return cases

    def _grammar_cases(self) -> list[Case]:
        cases = []
        for fields, status, pattern in _hard_grammars(self._client):
            case = self._ask_plainly(CHAT, _QUESTION | fields)
            if case.plain.status != status or not re.match(pattern, case.plain.text):
                raise StressError(f"{case.plain} is not {status} and {pattern}, for {str(fields)[:200]}")
            cases.append(case)
        return cases


def _spoiled(rng: random.Random, body: Json) -> bytes:
    raw = json.dumps(body).encode()
    bad_field = {rng.choice([*body, "tools", "stop", "json_schema"]): rng.choice(_BAD_VALUES)}
    return rng.choice([raw[: rng.randrange(len(raw))], rng.randbytes(99), *[json.dumps(body | bad_field).encode()] * 3])
