"""`usage` and `timings` as JSON, in OpenAI's and llama-server's shapes."""

from typing import Any

from localspec.data.events import Reply


def usage(*replies: Reply, choices: int = 1) -> dict[str, Any]:
    """Each run of `choices` replies has one prompt, which counts once."""
    each = [reply.usage for reply in replies]
    read = sum(counts.prompt_tokens for counts in each[::choices])
    written = sum(c.completion_tokens for c in each)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(counts.cached_tokens for counts in each[::choices])},
        "completion_tokens_details": {
            "accepted_prediction_tokens": sum(counts.accepted_prediction_tokens for counts in each),
            "rejected_prediction_tokens": sum(counts.rejected_prediction_tokens for counts in each),
            "reasoning_tokens": sum(counts.thinking_tokens for counts in each),
        },
    }


def extras(first: Reply, *others: Reply) -> dict[str, Any]:
    """What every protocol's answer carries beyond its own fields."""
    relaxed = sum(reply.usage.relaxed_tokens for reply in (first, *others))
    lossy = {"lossy": {"rule": first.lossy_rule, "relaxed_tokens": relaxed}} if first.lossy_rule else {}
    return {"timings": timings(first), **lossy}


def timings(reply: Reply) -> dict[str, float]:
    counts = reply.usage
    times = reply.timings
    read = counts.prompt_tokens - counts.cached_tokens
    speed = times.tokens_per_second
    return {
        "cache_n": counts.cached_tokens,
        "prompt_n": read,
        "prompt_ms": 1000 * times.prompt_seconds,
        "prompt_per_token_ms": 1000 * times.prompt_seconds / read,
        "prompt_per_second": read / times.prompt_seconds if times.prompt_seconds else 0,
        "predicted_n": counts.completion_tokens,
        "predicted_ms": 1000 * times.writing_seconds,
        "predicted_per_token_ms": 1000 / speed if speed else 0,
        "predicted_per_second": speed,
        "draft_n": times.drafted,
        "draft_n_accepted": times.accepted,
    }
