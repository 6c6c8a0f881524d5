"""From a request to the prompt's tokens, the grammar that holds the reply, and the way to read the reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from localspec.chat.chat_format import ChatFormat, ChatPrompt
from localspec.chat.formats.parser import Expectation, ReplyParser
from localspec.chat.reply_constraint import ReplyConstraints
from localspec.chat.template import ChatTemplate
from localspec.contracts.text import Constraint, Tokenizer
from localspec.data.messages import Message
from localspec.data.request import Request
from localspec.errors import ContextOverflowError, InvalidInputError

# Text with more characters than this for each token of context is refused without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 64
_CHARACTERS_TRIED_FIRST = 4


@dataclass
class Prepared:
    tokens: list[int]
    stops: Sequence[str]
    parser: ReplyParser = field(default_factory=ReplyParser)
    constraint: Constraint | None = None


class Prompter:
    """Threads may share it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        context_size: int,
        tools_template: ChatTemplate | None = None,
        system: str = "",
    ) -> None:
        """Some files have a second template, for requests with tools. `system` is for chats that start without one."""
        self._system = system
        self.template = template
        self._tokenizer = tokenizer
        self._context_size = context_size
        self._format = ChatFormat(template, tokenizer)
        self._tools_format = ChatFormat(tools_template, tokenizer) if tools_template else self._format
        self._constraints = ReplyConstraints(tokenizer)
        self.can_think = bool(self._format.format.thoughts)
        self.summary = self._tools_format.format.summary()

    def tokens(self, request: Request) -> list[int]:
        """The prompt, however long."""
        prompt = request.prompt
        if isinstance(prompt, tuple):
            if not all(0 <= token < self._tokenizer.size for token in prompt):
                raise InvalidInputError(f"The prompt's token ids must be from 0 to {self._tokenizer.size - 1}.")
            return list(prompt)
        if not isinstance(prompt, str):
            return self._tokenize_parts(self._chat_prompt(prompt, request).parts)
        if request.suffix is None:
            return self.tokenize(prompt)
        if not (markers := self._tokenizer.fill_in_markers):
            raise InvalidInputError("This model has no fill-in-the-middle tokens, so it cannot take a suffix.")
        before, after = (self.tokenize(text, is_prompt=False) for text in (prompt, request.suffix))
        return [*self.tokenize(""), markers[0], *before, markers[1], *after, markers[2]]

    def prepare(self, request: Request) -> Prepared:
        settings = request.settings
        if not isinstance(request.prompt, list):
            self._refuse_early(request.prompt if isinstance(request.prompt, str) else "")
            tokens = self._fitting(self.tokens(request))
            constraint = self._constraints.constraint(Expectation.of_raw_text(settings.holds_the_answer), settings)
            return Prepared(tokens, settings.stop, constraint=constraint)
        parts, expected = self._chat_prompt(request.prompt, request)
        self._refuse_early("".join(parts))
        tokens = self._fitting(self._tokenize_parts(parts))
        constraint = self._constraints.constraint(expected, settings)
        return Prepared(tokens, [*expected.format.stops, *settings.stop], ReplyParser(expected), constraint)

    def tokenize(self, text: str, is_prompt: bool = True) -> list[int]:
        self._check_length(len(text))
        return self._tokenizer.tokenize(text, is_prompt=is_prompt)

    def _chat_prompt(self, messages: list[Message], request: Request) -> ChatPrompt:
        if self._system and messages[0]["role"] != "system":
            messages = [Message(role="system", content=self._system), *messages]
        chat_format = self._tools_format if request.settings.callable_tools else self._format
        return chat_format.prompt(messages, request.settings, request.continues)

    def _tokenize_parts(self, parts: list[str]) -> list[int]:
        self._check_length(sum(map(len, parts)))
        return self._tokenizer.tokenize_parts(parts) if len(parts) > 1 else self._tokenizer.tokenize(parts[0])

    def _check_length(self, characters: int) -> None:
        if characters > _MAX_CHARACTERS_PER_TOKEN * self._context_size:
            raise self._overflow(f"{characters:,} characters")

    def _refuse_early(self, text: str) -> None:
        """Some tokenizers take a minute over a long text, whose start may already be far too much."""
        start = text[: _CHARACTERS_TRIED_FIRST * self._context_size]
        if len(text) > 2 * len(start) and len(self._tokenizer.tokenize(start)) > 1.5 * self._context_size:
            raise self._overflow(f"{len(text):,} characters")

    def _fitting(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InvalidInputError("The prompt is empty. Give the model some text.")
        if len(tokens) >= self._context_size:
            raise self._overflow(f"{len(tokens):,} tokens")
        return tokens

    def _overflow(self, size: str) -> ContextOverflowError:
        # Agents look for the first sentence, with no comma in its number, and then shorten their history.
        return ContextOverflowError(
            f"This model's maximum context length is {self._context_size} tokens. The prompt has {size}, which leaves "
            f"no room for a reply within {self._context_size:,}. Shorten it, or raise --ctx-size."
        )
