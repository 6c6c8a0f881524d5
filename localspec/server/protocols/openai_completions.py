"""OpenAI's text completions, which take no chat template."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic import StrictInt

from localspec.data import wire
from localspec.data.events import Event, Reply
from localspec.data.request import Request, Settings
from localspec.errors import InvalidInputError
from localspec.server.protocols import base
from localspec.server.protocols.base import Json, Many, given
from localspec.server.protocols.openai import MAX_CHOICES, Choices, CompletionBody


class _Body(CompletionBody):
    prompt: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]]
    suffix: str | None = None
    logprobs: int | None = None
    echo: bool | None = None


class Completion(Choices):
    def __init__(self, raw: Any, defaults: Settings, model_name: str, reads_images: bool = False) -> None:
        body = base.parse(_Body, raw)
        super().__init__(body, model_name, "cmpl-", ("text_completion", "text_completion"))
        settings = defaults.updated(body.settings() | given(logprobs=body.logprobs))
        is_batch = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        listed: Any = body.prompt if is_batch else [body.prompt]
        prompts = [prompt if isinstance(prompt, str) else tuple(prompt) for prompt in listed]
        if len(prompts) * self._choices > MAX_CHOICES:
            raise InvalidInputError(
                f"The prompts times n must be at most {MAX_CHOICES}. Send them in several requests."
            )
        if (body.echo or body.suffix) and not all(isinstance(prompt, str) for prompt in prompts):
            raise InvalidInputError("echo and suffix need a prompt of text, not of tokens.")
        if body.echo and body.logprobs is not None:
            raise InvalidInputError("The prompt's own logprobs are not supported. Leave out echo or logprobs.")
        self.requests = [
            Request(prompt, settings, body.suffix or None, choice=at)
            for prompt in prompts
            for at in range(self._choices)
        ]
        self._echoes = [str(request.prompt) if body.echo else "" for request in self.requests]
        self._has_logprobs = body.logprobs is not None
        self._offsets: Counter[int] = Counter()

    def whole(self, replies: Sequence[Reply]) -> Json:
        return self._framed([self._choice(at, reply, reply.finish_reason) for at, reply in enumerate(replies)], replies)

    def chunks(self, index: int, event: Event) -> str:
        choice = self._choice(index, event, event.reply.finish_reason if event.reply else None)
        return self._chunk([choice], **(wire.extras(event.reply) if event.reply else {}))

    def _choice(self, index: int, holder: Event | Reply, finish_reason: str | None) -> Json:
        text = self._echoes[index] + holder.text
        self._echoes[index] = ""
        entries = base.logprob_entries(holder.logprobs)
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry["token"])
        logprobs = {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in entry["top_logprobs"][::-1]} for entry in entries
            ],
            "text_offset": offsets,
        }
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": finish_reason,
        }
