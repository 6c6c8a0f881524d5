"""`usage` and `timings` as JSON, in OpenAI's and llama-server's shapes. Private."""

from typing import Any

from localspec.events import Reply


def usage(reply: Reply) -> dict[str, Any]:
    counts = reply.usage
    return {
        "prompt_tokens": counts.prompt_tokens,
        "completion_tokens": counts.completion_tokens,
        "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": counts.accepted_prediction_tokens,
            "rejected_prediction_tokens": counts.rejected_prediction_tokens,
        },
    }


def timings(reply: Reply) -> dict[str, float]:
    counts, times = reply.usage, reply.timings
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
