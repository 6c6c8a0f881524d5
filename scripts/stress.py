"""Sends a server mixed requests from many clients, and exits with 1 if it fails any or grows.

The requests cover every protocol, whole and streamed, with hang-ups, bad bodies and prompts near the context's end.
Each reply must be the one that its request got alone.
Run it with the checkout's Python: .venv/bin/python scripts/stress.py
"""

import argparse
import http.client
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from tqdm import tqdm

Json = dict[str, Any]
CONTEXT = 512
REPLY_TOKENS = 12
CASES_PER_ROUTE = 6
PHASES = 4
# After the first phase, memory may grow by this share and this much more, which is what the allocator moves by.
GROWTH_SHARE = 0.02
GROWTH_BYTES = 8 * 10**6
BAD_VALUES = [None, -5, 1e99, "x", "\ud800", [], [[]], {}, {"type": 1}, [{"role": 5}], True]
WORDS = ("river", "stone", "lamp", "orange", "violin", "harbour", "winter", "engine", "garden", "mirror", "falcon")


class Route(NamedTuple):
    fields: Callable[[str], Json]
    text_of: Callable[[Json], str]  # a whole answer, or one event of a stream


def _chat(prompt: str) -> Json:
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
    "/v1/chat/completions": Route(_chat, _choice_text),
    "/v1/completions": Route(lambda prompt: {"prompt": prompt}, _choice_text),
    "/v1/responses": Route(lambda prompt: {"input": prompt}, _response_text),
    "/v1/messages": Route(_chat, _anthropic_text),
    "/api/chat": Route(_chat, lambda answer: answer["message"]["content"]),
    "/api/generate": Route(lambda prompt: {"prompt": prompt}, lambda answer: answer["response"]),
}
OTHER_ROUTES = ("/health", "/v1/models", "/props", "/metrics", "/api/tags", "/api/ps", "/", "/absent")


class Case(NamedTuple):
    path: str
    body: Json
    alone: tuple[int, str]  # the status and the text


class Client:
    def __init__(self, port: int) -> None:
        self._port = port

    @contextmanager
    def sent(self, path: str, body: bytes | None, length: int | None = None) -> Iterator[http.client.HTTPConnection]:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=600)) as connection:
            headers = {"Content-Length": str(length)} if length else {}
            connection.request("GET" if body is None else "POST", path, body, headers)
            yield connection

    def raw(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        with self.sent(path, body) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def ask(self, path: str, body: Json) -> tuple[int, str]:
        status, raw = self.raw(path, json.dumps(body).encode())
        events = [json.loads(event) for event in re.findall(rb"^(?:data: )?(\{.*)", raw, re.MULTILINE)]
        if status == 200 and any(event.get("error") or event.get("type") == "response.failed" for event in events):
            return 500, ""
        return status, "".join(map(ROUTES[path].text_of, events)) if status == 200 else ""


def make_cases(client: Client) -> list[Case]:
    """Of each route's prompts, one nearly fills the context and one overflows it."""
    chance = random.Random(0)
    cases = []
    for path, route in ROUTES.items():
        for number in range(CASES_PER_ROUTE):
            start = " ".join(chance.choices(WORDS, k=4))
            body = {"temperature": 1, "seed": len(cases), "max_tokens": REPLY_TOKENS, "stream": False}
            lengths = range(CONTEXT, 0, -4) if number == 0 else [2 * CONTEXT if number == 1 else 0]
            for length in lengths:
                whole = body | route.fields(start + " a" * length)
                if (alone := client.ask(path, whole))[0] == 200:
                    break
            cases.append(Case(path, whole, alone))
    return cases


def one_request(client: Client, cases: list[Case], number: int) -> tuple[str, str | None]:
    """What kind it was, and what went wrong."""
    chance = random.Random(number)
    (kind,) = chance.choices(["reply", "hang-up", "bad body", "other route"], [12, 3, 4, 1])
    path, body, alone = chance.choice(cases)
    body = {**body, "stream": chance.random() < 0.5, "draft_tokens": chance.choice(["auto", "auto", 0, 4])}
    raw = json.dumps(body).encode()
    if kind == "reply":
        answer = client.ask(path, body)
        return kind if alone[0] == 200 else "overflow", None if answer == alone else f"{path}: {answer} for {alone}"
    if kind == "hang-up":
        # In the middle of the body, while it waits, or while a long reply is being written.
        raw = json.dumps({**body, "max_tokens": CONTEXT}).encode()
        with client.sent(path, raw[:-9] if chance.random() < 0.2 else raw, len(raw)):
            time.sleep(chance.choice([0, 0.02, 0.5]))
        return kind, None
    if kind == "bad body":
        spoiled = {**body, chance.choice([*body, "tools", "stop", "json_schema"]): chance.choice(BAD_VALUES)}
        raw = chance.choice(
            [raw[: chance.randrange(len(raw))], chance.randbytes(99), *[json.dumps(spoiled).encode()] * 3]
        )
        status, _ = client.raw(path, raw)
    else:
        status, _ = client.raw(path := chance.choice(OTHER_ROUTES))
    return kind, f"{path}: status {status} for {raw[:200]!r}" if status >= 500 else None


def at_rest(client: Client, server: psutil.Process) -> tuple[int, int]:
    """The resident bytes and open files of the server's processes, once it has no request left."""
    deadline = time.monotonic() + 60
    while b"llamacpp:requests_processing 0" not in client.raw("/metrics")[1]:
        if time.monotonic() > deadline:
            sys.exit("FAILED: requests are still open a minute after their clients left.")
        time.sleep(0.1)
    time.sleep(0.5)
    processes = [server, *server.children(recursive=True)]
    files = sum(process.num_handles() if psutil.WINDOWS else process.num_fds() for process in processes)
    return sum(process.memory_info().rss for process in processes), files


@contextmanager
def serving(arguments: list[str], log: Path) -> Iterator[tuple[Client, psutil.Process]]:
    command = [sys.executable, "-m", "localspec", "serve", *arguments, "--port", "0", "--ctx-size", str(CONTEXT)]
    with log.open("wb") as output, subprocess.Popen(command, stderr=output) as server:
        try:
            while not (found := re.search(rb":(\d+)/v1", log.read_bytes())):
                if server.poll() is not None:
                    sys.exit(f"The server did not start:\n{log.read_text(errors='replace')[-1000:]}")
                time.sleep(0.1)
            yield Client(int(found[1])), psutil.Process(server.pid)
        finally:
            server.terminate()


def stress(client: Client, server: psutil.Process, requests: int, clients: int) -> list[str]:
    cases = make_cases(client)
    kinds = Counter[str]()
    faults = []
    levels = []
    if len(texts := {case.alone[1] for case in cases}) < len(cases) / 3:
        sys.exit(f"This model gave only {len(texts)} different replies, so a mix-up could go unseen. Use another.")
    with ThreadPoolExecutor(clients) as pool, tqdm(total=requests, unit=" requests", disable=None) as progress:
        for phase in range(PHASES):
            numbers = range(requests * phase // PHASES, requests * (phase + 1) // PHASES)
            for kind, fault in pool.map(lambda number: one_request(client, cases, number), numbers):
                kinds[kind] += 1
                faults += [fault] if fault else []
                progress.update()
            levels.append(at_rest(client, server))
    sizes, files = zip(*levels, strict=True)
    print(
        f"{requests:,} requests from {clients} clients: {', '.join(f'{n} {kind}' for kind, n in kinds.most_common())}"
    )
    print(f"After each quarter: {', '.join(f'{size / 1e6:.0f}' for size in sizes)} MB; {files} open files")
    faults += ["memory grew"] if sizes[-1] > sizes[0] * (1 + GROWTH_SHARE) + GROWTH_BYTES else []
    return faults + (["open files grew"] if files[-1] > files[0] else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other arguments go to localspec serve.")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16, choices=range(1, 65), metavar="N")
    options, for_server = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "server.log")
        with serving(for_server or ["smollm2-135m", "--draft", "smollm2-135m-q4"], log) as (client, server):
            faults = stress(client, server, options.requests, options.clients)
        said = log.read_text(errors="replace")
    faults += [f"the server said:\n{said[-2000:]}"] if re.search("Traceback|Loading the model again", said) else []
    for fault in faults[:20]:
        print(f"FAILED: {fault}")
    print(f"{len(faults)} faults")
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    try:
        main()
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"FAILED: the server dropped a client: {error!r}")
