"""Sends a server mixed requests from many clients while faults are injected, and exits with 1 if it breaks a promise.

Every request must end within a minute, with plain decoding's reply or with an error that names the injected fault.
Memory must stay level, and no request's preparation may hold up another's stream.
Run it with the checkout's Python: .venv/bin/python scripts/stress.py
"""

import argparse
import http.client
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import psutil
from stress_client import CHAT, DEADLINE_SECONDS, Client, StressError, chat
from stress_faults import FAULTS, Fault, Server, serving
from stress_requests import CONTEXT, Traffic, uncached
from tqdm import tqdm

from localspec import LocalspecError
from localspec.hub.names import resolve

# A restart would hide a leak, so the faults come first, and memory is measured over the phases that follow.
CALM_PHASES = 5
WARM_UPS = 6
# After the first of those, memory may grow by this share and this much more, which is what the allocator moves by.
GROWTH_SHARE = 0.02
GROWTH_BYTES = 8 * 10**6
USUAL_SERVER = ["smollm2-135m", "--draft", "smollm2-135m-q4"]


class Stress:
    def __init__(self, server: Server, pool: ThreadPoolExecutor, progress: tqdm) -> None:
        self.failures: list[str] = []
        self.traffic = Traffic(server.client)
        self._server = server
        self._pool = pool
        self._progress = progress
        self._numbers = itertools.count(-1, -1)  # for requests beside the counted ones

    def faulty_phase(self, numbers: Sequence[int], name: str, fault: Fault) -> None:
        self._progress.set_description(name)
        early = len(numbers) // 4
        sending = [self._pool.submit(self._send, number) for number in numbers]
        wait(sending[:early])
        self.traffic.true_errors = fault.true_errors
        with self._noting_failures():
            fault.inject(self._server)
        self._server.client.wait_for("/health", b'"ok"')
        _finish(sending)
        self.traffic.true_errors = ""

    def warm_up(self) -> None:
        """Fills the cache of compiled grammars and each preparing thread's heap, which a restart has emptied."""
        bodies = [uncached(body, next(self._numbers)) for body in self.traffic.hard_grammars() * WARM_UPS]
        _finish([self._pool.submit(self._server.client.ask, CHAT, body) for body in bodies])

    def calm_phase(self, numbers: Sequence[int]) -> tuple[int, int]:
        """Returns the resident bytes and open files of the server's processes, once it has no request left."""
        self._progress.set_description("no fault")
        _finish([self._pool.submit(self._send, number) for number in numbers])
        self._server.client.wait_for("/metrics", b"llamacpp:requests_processing 0")
        time.sleep(0.5)
        processes = [self._server.process, *self._server.process.children(recursive=True)]
        files = sum(process.num_handles() if psutil.WINDOWS else process.num_fds() for process in processes)
        return sum(process.memory_info().rss for process in processes), files

    def longest_pauses(self) -> tuple[float, float]:
        """In a stream, beside requests that are slow to prepare: sent one at a time, and then all at once."""
        bodies = self.traffic.slow_to_prepare()

        def pause_beside(group: Sequence[dict]) -> float:
            encoded = [json.dumps(uncached(body, next(self._numbers))).encode() for body in group]
            sending = [self._pool.submit(self._server.client.raw, CHAT, body) for body in encoded]
            pause = _longest_pause(self._server.client, lambda: all(each.done() for each in sending))
            for status, content in (each.result() for each in sending):
                if status not in (200, 400):
                    self.failures.append(f"A request that is slow to prepare got {status}: {content[:200]!r}")
            return pause

        return max(pause_beside([body]) for body in bodies), pause_beside(bodies)

    def _send(self, number: int) -> None:
        with self._noting_failures():
            self.traffic.send(number)
        self._progress.update()

    @contextmanager
    def _noting_failures(self) -> Iterator[None]:
        try:
            yield
        except StressError as error:
            self.failures.append(str(error))
        except (OSError, http.client.HTTPException) as error:
            self.failures.append(f"The server dropped a client: {error!r}")


def _finish(futures: Sequence[Future]) -> None:
    for future in futures:
        future.result()


def _longest_pause(client: Client, is_over: Callable[[], bool]) -> float:
    """Between the events of one stream after another, so the wait for a stream's first token counts too."""
    body = json.dumps({**chat("Tell me a long story."), "temperature": 0, "max_tokens": 100, "stream": True}).encode()
    times = [time.monotonic()]
    while not is_over():
        with client.sent(CHAT, body) as connection:
            times += [time.monotonic() for line in connection.getresponse() if b'"content"' in line]
    return max((later - earlier for earlier, later in itertools.pairwise(times)), default=0)


def run(server: Server, options: argparse.Namespace) -> list[str]:
    """Prints the figures, and returns the failures."""
    faults = {name: FAULTS[name] for name in options.faults if FAULTS[name].is_possible(server)}
    among_faults = options.requests * 2 // 5 if faults else 0
    with ThreadPoolExecutor(options.clients) as pool, tqdm(total=options.requests, disable=None) as progress:
        stress = Stress(server, pool, progress)
        for at, (name, fault) in enumerate(faults.items()):
            stress.faulty_phase(range(at, among_faults, len(faults)), name, fault)
        log_length = len(server.said())
        stress.warm_up()
        calm = range(among_faults, options.requests)
        levels = [stress.calm_phase(calm[at::CALM_PHASES]) for at in range(CALM_PHASES)]
        pauses = stress.longest_pauses()
    sizes, files = zip(*levels, strict=True)
    longest_wait = max(server.client.waits)
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in stress.traffic.kinds.most_common())
    print(f"{options.requests:,} requests from {options.clients} clients: {kinds}")
    print(f"Faults injected: {', '.join(faults) or 'none'}")
    print(f"Requests that got a true error first: {len(stress.traffic.retried)}")
    print(f"Longest wait for an answer: {longest_wait:.1f} s")
    print(f"After each phase without faults: {', '.join(f'{size / 1e6:.0f}' for size in sizes)} MB; {files} open files")
    print(f"Longest pause in a stream: {pauses[0]:.2f} s beside one slow preparation, {pauses[1]:.2f} s beside all")
    said = server.said()
    checks = {
        "a request waited past its deadline": longest_wait > DEADLINE_SECONDS,
        "memory grew": sizes[-1] > sizes[0] * (1 + GROWTH_SHARE) + GROWTH_BYTES,
        "open files grew": files[-1] > files[0],
        "a stream paused for too long": max(pauses) > options.max_pause,
        f"the server said:\n{said[-2000:]}": "Traceback" in said or "Loading the model again" in said[log_length:],
    }
    return stress.failures + [failure for failure, has_happened in checks.items() if has_happened]


def _fault_names(text: str) -> list[str]:
    names = [] if text == "none" else text.split(",")
    if unknown := set(names) - FAULTS.keys():
        raise argparse.ArgumentTypeError(f"there is no fault {min(unknown)!r}")
    return names


def main() -> None:
    epilog = f"Any other arguments go to localspec serve, the model first. By default: {' '.join(USUAL_SERVER)}"
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16, choices=range(1, 65), metavar="N")
    parser.add_argument("--faults", type=_fault_names, default=list(FAULTS), help=f"none, or of {','.join(FAULTS)}")
    parser.add_argument("--max-pause", type=float, default=2, metavar="SECONDS")
    options, for_server = parser.parse_known_args()
    if not for_server or for_server[0].startswith("-"):
        for_server = [*USUAL_SERVER, *for_server]
    model, *arguments = for_server
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(resolve(model), [*arguments, "--ctx-size", str(CONTEXT)], Path(folder)) as server,
    ):
        failures = run(server, options)
    for failure in failures[:20]:
        print(f"FAILED: {failure}")
    print(f"{len(failures)} failures")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    try:
        main()
    except (StressError, LocalspecError) as error:
        sys.exit(f"FAILED: {error}")
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"FAILED: the server dropped a client: {error!r}")
