"""The temperature sweep on an OpenAI-compatible server, by the client's clock."""

import http.client
import json
import time
import urllib.error
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from localspec.data.request import Settings
from localspec.errors import InvalidInputError, LocalspecError
from localspec.measure import intervals
from localspec.measure.prompts import Prompt
from localspec.measure.report import Plot, Report, Series, Table, number, with_interval
from localspec.measure.runs import REPLY_TOKENS, ratio, turns
from localspec.measure.sweep_temperature import sampling_name, samplings

_QUIET_SECONDS = 600
_MAX_LINE = 1 << 20


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    api_key: str | None

    @property
    def endpoint(self) -> str:
        try:
            parts = urlsplit(self.url if "://" in self.url else f"http://{self.url}")
        except ValueError:
            parts = None
        if not parts or parts.scheme not in ("http", "https") or not parts.hostname:
            raise InvalidInputError(f"--url must be like http://127.0.0.1:8080/v1, not {self.url[:100]!r}.")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        return parts._replace(path=f"{path}/chat/completions").geturl()


def sweep(server: Server, settings: Settings, prompts: Sequence[Prompt], seconds: float) -> Report:
    cells = samplings(settings)
    speeds: defaultdict[object, list[float]] = defaultdict(list)
    drafts: defaultdict[object, Counter[str]] = defaultdict(Counter)
    _timed(server, prompts[0], settings.updated({"max_tokens": 2}), 0)  # a server may load its model only now
    for turn, sampling in turns(seconds, 1, list(cells)):
        speed, counts = _timed(server, prompts[turn % len(prompts)], cells[sampling], turn)
        speeds[sampling] += [speed] if speed else []
        drafts[sampling].update(counts)
    rows: list[dict[str, Any]] = [
        {
            **{
                "temperature": sampling[0],
                "truncated": sampling[1],
                "tokens_per_second": intervals.mean(speeds[sampling]),
            },
            "accepted_share": ratio(drafts[sampling]["draft_n_accepted"], drafts[sampling]["draft_n"]),
        }
        for sampling in cells
    ]
    cells_text = [
        [
            sampling_name(row["truncated"]),
            f"{row['temperature']:g}",
            with_interval(row["tokens_per_second"], ".1f"),
            number(row["accepted_share"], ".0%"),
        ]
        for row in rows
    ]
    note = (
        "Speeds are by this machine's clock; more --seconds narrow their intervals. Drafts accepted is the server's "
        "own count, or - if it gives none. Tokens after a rejected one count as rejected, which a local sweep's do not."
    )
    table = Table("Speed by temperature", ["Sampling", "Temp.", "Tokens/s (95%)", "Drafts accepted"], cells_text, note)
    series = [
        Series(
            sampling_name(kind),
            [(row["temperature"], row["tokens_per_second"]) for row in rows if row["truncated"] == kind],
        )
        for kind in (True, False)
    ]
    return Report("Temperature", {"rows": rows}, [table], [Plot(table.title, "temperature", "tokens a second", series)])


def _timed(server: Server, prompt: Prompt, settings: Settings, turn: int) -> tuple[float | None, dict[str, int]]:
    """Tokens a second after the first, and the draft counts if the server gives llama-server's."""
    body = {name: getattr(settings, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    body |= {"model": server.model, "messages": prompt.messages, "max_tokens": settings.max_tokens or REPLY_TOKENS}
    body |= {"seed": ((settings.seed or 0) + turn) % 2**31, "stream": True, "stream_options": {"include_usage": True}}
    arrivals = []
    tokens = 0
    counts = dict[str, int]()
    try:
        for chunk in _chunks(server, body | {"lookup_history": False, "cache_prompt": False}):
            if error := chunk.get("error"):
                raise LocalspecError(f"The server failed: {str(error)[:300]}. See its log.")
            tokens = int((chunk.get("usage") or {}).get("completion_tokens") or tokens)
            counts |= {
                key: int(n) for key, n in (chunk.get("timings") or {}).items() if key in ("draft_n", "draft_n_accepted")
            }
            delta = (chunk.get("choices") or [{}])[0].get("delta") or {}
            if any(delta.get(key) for key in ("content", "reasoning_content", "reasoning")):
                arrivals.append(time.perf_counter())
    except urllib.error.HTTPError as error:
        said = error.read(300).decode(errors="replace").strip()
        way_out = "Give its key with --api-key." if error.code in (401, 403) else "Check --url, and the MODEL's name."
        raise LocalspecError(f"{server.endpoint} answered {error.code}: {said}\n{way_out}") from error
    except (OSError, http.client.HTTPException) as error:
        raise LocalspecError(
            f"Cannot reach {server.endpoint}: {getattr(error, 'reason', error)}. Start the server, or check --url."
        ) from error
    except LocalspecError:
        raise
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        raise LocalspecError(f"{server.endpoint} does not stream as OpenAI's chat API does. Check --url.") from error
    return ratio((tokens or len(arrivals)) - 1, arrivals[-1] - arrivals[0]) if arrivals else None, counts


def _chunks(server: Server, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    request = urllib.request.Request(server.endpoint, json.dumps(body).encode(), {"Content-Type": "application/json"})
    if server.api_key:
        request.add_unredirected_header("Authorization", f"Bearer {server.api_key}")
    # A proxy's buffering would be timed too.
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=_QUIET_SECONDS) as response:
        if response.headers.get_content_type() != "text/event-stream":
            raise ValueError("not a stream")
        while line := response.readline(_MAX_LINE):
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                yield json.loads(line[5:])
