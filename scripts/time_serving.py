"""Measures the server: embeddings and reranking beside llama-server, the cost of --all, and switching among models.

Each part prints a table, and ends with an error if it misses its target. Run it with the checkout's Python:

  time_serving.py pooling --llama-server PROGRAM EMBEDDER.gguf RERANKER.gguf
  time_serving.py all MODEL
  time_serving.py switching --max-ram GB MODEL MODEL MODEL
"""

import argparse
import functools
import http.client
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from localspec.backend.devices import default_threads

_SERVE = (sys.executable, "-m", "localspec", "serve")
_DEADLINE_SECONDS = 600
_PROMPTS = Path(__file__).with_name("prompts.txt").read_text(encoding="utf-8").strip().splitlines()
# Of a unit vector's numbers, and of scores as a share of the largest. 16-bit weights round about this much.
_MAX_DIFFERENCE = {"embed": 2e-3, "rerank": 2e-2}
_MIN_SHARE_OF_ONE_MODEL = 0.97
_MAX_WAIT_SECONDS = 60


class Server(NamedTuple):
    port: int
    process: psutil.Process

    def ask(self, path: str, body: object = None) -> bytes:
        """Unparsed, so that the client's own work is not timed. Each thread keeps its connection, as clients do."""
        connection = _connection(self.port, threading.get_ident())
        data = None if body is None else json.dumps(body)
        for is_the_last_try in False, True:
            try:
                connection.request("POST" if data else "GET", path, data, {"content-type": "application/json"})
                response = connection.getresponse()
                break
            except OSError:  # the server has closed an idle one
                connection.close()
                if is_the_last_try:
                    raise
        answer = response.read()
        if response.status != 200:
            raise ConnectionError(f"{path} gave {response.status}: {answer[:300]!r}")
        return answer


@functools.cache
def _connection(port: int, _thread: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port, _DEADLINE_SECONDS)


@contextmanager
def running(*words: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [*map(str, words), "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            server = Server(port, psutil.Process(process.pid))
            while not _is_up(server):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command[0]} ended:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


def _is_up(server: Server) -> bool:
    with suppress(OSError):
        return bool(server.ask("/health"))
    return False


def in_turns(servers: Sequence[Server], rounds: int, work: Callable[[Server, int], object]) -> list[list[float]]:
    """Each server's seconds for each round. They alternate, so that a change in the machine's load reaches both."""
    seconds: list[list[float]] = [[] for _ in servers]
    for number in range(rounds):
        for index in list(range(len(servers)))[:: 1 if number % 2 else -1]:
            time.sleep(0.05)  # the other's threads stop spinning
            start = time.perf_counter()
            work(servers[index], number)
            seconds[index].append(time.perf_counter() - start)
    return seconds


def _texts(count: int, words: int, seed: int) -> list[str]:
    vocabulary = [word for prompt in _PROMPTS for word in prompt.split() if word.isalpha()]
    chance = random.Random(seed)
    return [" ".join(chance.choices(vocabulary, k=chance.randint(words // 2, 3 * words // 2))) for _ in range(count)]


def _body(task: str, texts: list[str]) -> dict[str, Any]:
    return {"input": texts} if task == "embed" else {"query": "why is the sky blue", "documents": texts}


def _numbers(task: str, answer: bytes) -> Any:
    items = json.loads(answer)["data" if task == "embed" else "results"]
    key = "embedding" if task == "embed" else "relevance_score"
    return np.array([item[key] for item in sorted(items, key=lambda item: item["index"])])


def pooling(arguments: argparse.Namespace) -> bool:
    # A label, then the requests, the texts in each, their mean words, and the clients.
    loads = [
        ("One short text a request", 40, 1, 12, 1),
        ("The same, from 8 clients", 40, 1, 12, 8),
        ("64 short texts a request", 1, 64, 12, 1),
        ("16 long texts a request", 1, 16, 160, 1),
    ]
    is_met = True
    print("| Task | Load | llama-server, texts/s | localspec, texts/s | Ratio | Largest difference |")
    print("|---|---|---|---|---|---|")
    for task, model in ("embed", arguments.embedder), ("rerank", arguments.reranker):
        flag = "--embeddings" if task == "embed" else "--reranking"
        threads = "--threads", default_threads()
        with (
            running(arguments.llama_server, "-m", model, flag, *threads) as theirs,
            running(*_SERVE, model, *threads) as ours,
        ):
            for label, *load in loads:
                their_speed, our_speed, difference = _pooling_load([theirs, ours], task, arguments.rounds, *load)
                ratio = our_speed / their_speed
                print(f"| {task} | {label} | {their_speed:.0f} | {our_speed:.0f} | {ratio:.2f} | {difference:.1e} |")
                is_met &= ratio >= 1 and difference <= _MAX_DIFFERENCE[task]
    return is_met


def _pooling_load(
    servers: Sequence[Server], task: str, rounds: int, requests: int, count: int, words: int, clients: int
) -> tuple[float, float, float]:
    path = "/v1/embeddings" if task == "embed" else "/v1/rerank"
    bodies = [[_body(task, _texts(count, words, 1000 * at + n)) for n in range(requests)] for at in range(rounds + 1)]
    with ThreadPoolExecutor(clients) as pool:

        def work(server: Server, number: int) -> list[bytes]:
            return list(pool.map(lambda body: server.ask(path, body), bodies[number]))

        theirs, ours = (np.concatenate([_numbers(task, each) for each in work(at, rounds)]) for at in servers)
        seconds = in_turns(servers, rounds, work)
    difference = np.abs(theirs - ours).max() / (1 if task == "embed" else np.abs(theirs).max())
    their_speed, our_speed = (requests * count / statistics.median(each) for each in seconds)
    return their_speed, our_speed, difference


def all_against_one(arguments: argparse.Namespace) -> bool:
    texts: dict[Server, list[str]] = {}
    tokens: list[int] = []

    def work(server: Server, number: int) -> None:
        messages = [{"role": "user", "content": _PROMPTS[number % len(_PROMPTS)]}]
        body = {"model": arguments.model, "messages": messages, "max_tokens": 96, "seed": number}
        reply = json.loads(server.ask("/v1/chat/completions", body))
        texts.setdefault(server, []).append(reply["choices"][0]["message"]["content"])
        tokens.append(reply["usage"]["completion_tokens"])

    with ExitStack() as stack:
        flags = ["--prime-after", 0], ["--prime-after", 0, "--all"]
        servers = [stack.enter_context(running(*_SERVE, arguments.model, *each)) for each in flags]
        alone, among_all = in_turns(servers, arguments.rounds, work)
    ratio = sum(alone) / sum(among_all)
    written = sum(tokens) / 2
    is_same = texts[servers[0]] == texts[servers[1]]
    print("| `serve MODEL`, tokens/s | `serve --all`, tokens/s | Ratio | Same text |\n|---|---|---|---|")
    print(f"| {written / sum(alone):.1f} | {written / sum(among_all):.1f} | {ratio:.3f} | {is_same} |")
    return ratio >= _MIN_SHARE_OF_ONE_MODEL and is_same


def switching(arguments: argparse.Namespace) -> bool:
    """A reply counts as a model's if it is the text that the model gave when it was asked alone."""
    models = arguments.models

    def ask(name: str) -> str:
        body = {"model": name, "prompt": "Once upon a time,", "max_tokens": 16, "temperature": 0, "stream": False}
        return str(json.loads(server.ask("/v1/completions", body))["choices"][0]["text"])

    def timed(name: str) -> tuple[bool, float]:
        start = time.perf_counter()
        return ask(name) == expected[name], time.perf_counter() - start

    options = "--all", "--max-ram", arguments.max_ram, "--ctx-size", 1024, "--draft", "none", "--prime-after", 0
    with running(*_SERVE, *options) as server:
        expected = {}
        sizes = {}
        for name in models:
            expected[name] = ask(name)
            sizes |= {each["name"]: each["size"] for each in json.loads(server.ask("/api/ps"))["models"]}
        budget = arguments.max_ram * 10**9
        if len(set(expected.values())) < len(models) or sum(sizes.values()) <= budget:
            sys.exit("The models must answer differently, and must not fit together in --max-ram.")
        names = random.Random(0).choices(models, k=arguments.requests)
        start = time.perf_counter()
        with _watched(server.process) as (memory, engines), ThreadPoolExecutor(arguments.clients) as pool:
            results = list(pool.map(timed, names))
        seconds = time.perf_counter() - start
    print("| Model | Needs | Requests | Its own text | Median wait | Longest wait |\n|---|---|---|---|---|---|")
    for name in models:
        is_right, waits = zip(
            *(result for asked, result in zip(names, results, strict=True) if asked == name), strict=True
        )
        counts = f"{sizes[name] / 1e6:.0f} MB | {len(waits)} | {sum(is_right)}"
        print(f"| {name} | {counts} | {statistics.median(waits):.1f} s | {max(waits):.1f} s |")
    print(f"\n{len(engines)} engines in {seconds:.0f} s. Their memory peaked at {max(memory) / 1e6:.0f} MB.")
    return all(is_right and wait <= _MAX_WAIT_SECONDS for is_right, wait in results) and max(memory) <= budget


@contextmanager
def _watched(server: psutil.Process) -> Iterator[tuple[list[int], set[int]]]:
    """Samples the resident memory of all its children, and notes the engines among them."""
    memory: list[int] = []
    engines: set[int] = set()
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(0.05):
            with suppress(psutil.Error):  # one has just ended
                children = server.children(recursive=True)
                memory.append(sum(child.memory_info().rss for child in children))
                engines.update(child.pid for child in children if "spawn_main" in " ".join(child.cmdline()))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield memory, engines
    finally:
        is_over.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("pooling")
    part.set_defaults(run=pooling)
    part.add_argument("embedder")
    part.add_argument("reranker")
    part.add_argument("--llama-server", required=True, metavar="PROGRAM")
    part.add_argument("--rounds", type=int, default=9)
    part = parts.add_parser("all")
    part.set_defaults(run=all_against_one)
    part.add_argument("model")
    part.add_argument("--rounds", type=int, default=48)
    part = parts.add_parser("switching")
    part.set_defaults(run=switching)
    part.add_argument("models", nargs=3, help="as `localspec list` names them")
    part.add_argument("--max-ram", type=float, required=True, metavar="GB")
    part.add_argument("--clients", type=int, default=8)
    part.add_argument("--requests", type=int, default=300)
    arguments = parser.parse_args()
    try:
        if not arguments.run(arguments):
            sys.exit("The target was missed.")
    except OSError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
