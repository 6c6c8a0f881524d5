"""Counters for Prometheus, under llama-server's names so that its dashboards work."""

from collections.abc import Callable

from localspec.data.events import Reply

_COUNTERS: dict[str, tuple[str, Callable[[Reply], float]]] = {
    "prompt_tokens_total": ("Prompt tokens read", lambda r: r.usage.prompt_tokens - r.usage.cached_tokens),
    "prompt_tokens_cached_total": ("Prompt tokens found in the cache", lambda r: r.usage.cached_tokens),
    "prompt_seconds_total": ("Time up to first tokens", lambda r: r.timings.prompt_seconds),
    "tokens_predicted_total": ("Tokens written", lambda r: r.usage.completion_tokens),
    "tokens_predicted_seconds_total": ("Time after first tokens", lambda r: r.timings.writing_seconds),
    "spec_decode_num_draft_tokens_total": ("Tokens drafted", lambda r: r.timings.drafted),
    "spec_decode_num_accepted_tokens_total": ("Drafted tokens accepted", lambda r: r.timings.accepted),
}


class Metrics:
    def __init__(self) -> None:
        self._totals = dict.fromkeys(_COUNTERS, 0.0)

    def count(self, reply: Reply) -> None:
        for name, (_, amount) in _COUNTERS.items():
            self._totals[name] += amount(reply)

    def text(self, open_requests: int) -> str:
        rows = [(name, "counter", _COUNTERS[name][0], total) for name, total in self._totals.items()]
        rows.append(("requests_processing", "gauge", "Requests running or waiting", open_requests))
        return "".join(
            f"# HELP llamacpp:{name} {meaning}.\n# TYPE llamacpp:{name} {kind}\nllamacpp:{name} {value}\n"
            for name, kind, meaning, value in rows
        )
