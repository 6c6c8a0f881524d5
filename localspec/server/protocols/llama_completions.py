"""llama-server's /completion and /infill."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictInt

from localspec.data import wire
from localspec.data.events import Event, Logprob, Reply
from localspec.data.request import BANNING_BIAS, Request, Settings
from localspec.errors import InvalidInputError
from localspec.server.protocols import base, openai
from localspec.server.protocols.base import Json, Many, Open, Translation, given

_MAX_FILES = 1024


class _Body(Open):
    stream: bool | None = None
    n_predict: int | None = None
    n_probs: int | None = None
    n_cmpl: Annotated[int, Field(ge=1, le=openai.MAX_CHOICES)] | None = None
    return_tokens: bool | None = None
    logit_bias: Json | Many[tuple[StrictInt, bool | float]] | None = None

    def settings(self) -> Json:
        bias = self.logit_bias
        if isinstance(bias, list):
            bias = {str(token): BANNING_BIAS if amount is False else amount for token, amount in bias}
        own = given(logit_bias=base.bias_of(bias), logprobs=self.n_probs or None)
        if self.n_predict is not None:
            # 0 only fills the cache. The one token that the engine must write is not shown.
            own["max_tokens"] = max(self.n_predict, 1) if self.n_predict >= 0 else None
        return super().settings() | own


class _CompletionBody(_Body):
    prompt: str | Many[StrictInt] | Many[str | Many[StrictInt]]


class _File(BaseModel):
    text: str
    filename: str = "tmp"


class _InfillBody(_Body):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[Many[_File], Field(max_length=_MAX_FILES)] | None = None
    prompt: str | None = None


class _Completions(Translation):
    def __init__(self, body: _Body, model_name: str, requests: Sequence[Request]) -> None:
        choices = body.n_cmpl or 1
        if len(requests) * choices > openai.MAX_CHOICES:
            raise InvalidInputError(
                f"The prompts times n_cmpl must be at most {openai.MAX_CHOICES}. Send them in several requests."
            )
        self.requests = [replace(request, choice=at) for request in requests for at in range(choices)]
        self.is_streamed = bool(body.stream)
        self._model_name = model_name
        self._is_silent = body.n_predict == 0
        self._wants_tokens = body.return_tokens

    def whole(self, replies: Sequence[Reply]) -> Json | list[Json]:
        results = [self._piece(index, reply) | self._ending(index, reply) for index, reply in enumerate(replies)]
        return results if len(results) > 1 else results[0]

    def chunks(self, index: int, event: Event) -> str:
        if event.reply:
            return base.server_sent(self._piece(index, event) | self._ending(index, event.reply))
        return "" if self._is_silent else base.server_sent(self._piece(index, event))

    def closing(self, replies: Sequence[Reply]) -> str:
        return ""

    def failure(self, error: Exception) -> str:
        return base.server_sent(openai.error_body(error))

    def _piece(self, index: int, holder: Event | Reply) -> Json:
        piece = {"index": index, "content": "", "tokens": [], "stop": False}
        if self._is_silent:
            return piece
        return piece | given(content=holder.text, completion_probabilities=_probabilities(holder.logprobs) or None)

    def _ending(self, index: int, reply: Reply) -> Json:
        request = self.requests[index]
        usage = reply.usage
        is_cut = reply.finish_reason == "length"
        return {
            "stop": True,
            "tokens": list(reply.tokens) if self._wants_tokens and not self._is_silent else [],
            "model": self._model_name,
            "tokens_predicted": 0 if self._is_silent else usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "truncated": is_cut and usage.completion_tokens != request.settings.max_tokens,
            "has_new_line": "\n" in reply.text and not self._is_silent,
            "stop_type": "limit" if is_cut or self._is_silent else "word" if reply.stop_text else "eos",
            "stopping_word": reply.stop_text or "",
            **wire.extras(reply),
        }


class Completion(_Completions):
    def __init__(self, raw: Any, defaults: Settings, model_name: str, reads_images: bool = False) -> None:
        body = base.parse(_CompletionBody, raw)
        settings = defaults.updated(body.settings())
        is_batch = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        prompts: Any = body.prompt if is_batch else [body.prompt]
        requests = [Request(prompt if isinstance(prompt, str) else tuple(prompt), settings) for prompt in prompts]
        super().__init__(body, model_name, requests)


class Infill(_Completions):
    def __init__(self, raw: Any, defaults: Settings, model_name: str, reads_images: bool = False) -> None:
        body = base.parse(_InfillBody, raw)
        request = Request(body.input_prefix + (body.prompt or ""), defaults.updated(body.settings()), body.input_suffix)
        super().__init__(body, model_name, [request])
        self.files = [(file.filename, file.text) for file in body.input_extra or ()]


def _probabilities(logprobs: Sequence[Logprob]) -> list[Json]:
    entries = base.logprob_entries(logprobs)
    for logprob, entry in zip(logprobs, entries, strict=True):
        entry["id"] = logprob.token
        for other, its_entry in zip(logprob.top, entry["top_logprobs"], strict=True):
            its_entry["id"] = other.token
    return entries
