"""From a request to the prompt's tokens, the grammar that holds the reply, and the way to read the reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from localspec.chat.chat_format import ChatFormat
from localspec.chat.formats.parser import Expectation, ReplyParser
from localspec.chat.image_marks import ImageMarks, Segment
from localspec.chat.reply_constraint import ReplyConstraints
from localspec.chat.template import ChatTemplate
from localspec.contracts.images import PLACEHOLDER, ImageBlock, ImageReader, PlacedBlock
from localspec.contracts.text import Constraint, Tokenizer
from localspec.data.images import Image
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
    images: Sequence[PlacedBlock] = ()


class Prompter:
    """Threads may share it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        context_size: int,
        tools_template: ChatTemplate | None = None,
        system: str = "",
        image_reader: ImageReader | None = None,
    ) -> None:
        """Some files have a second template, for requests with tools. `system` is for chats that start without one."""
        self._system = system
        self._image_reader = image_reader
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
            return self._tokenize_segments(self._chat_prompt(prompt, request)[0])[0]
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
        segments, expected = self._chat_prompt(request.prompt, request)
        self._refuse_early(_as_text(segments))
        tokens, images = self._tokenize_segments(segments)
        self._fitting(tokens)
        if images and images[-1].end == len(tokens):
            raise InvalidInputError("The prompt ends with an image, so there is nothing to go on from. Add some text.")
        constraint = self._constraints.constraint(expected, settings)
        return Prepared(tokens, [*expected.format.stops, *settings.stop], ReplyParser(expected), constraint, images)

    def rendered(self, request: Request) -> str:
        """The prompt as text, for people to read."""
        if isinstance(request.prompt, list):
            return _as_text(self._chat_prompt(request.prompt, request)[0])
        return b"".join(self._tokenizer.pieces[token] for token in self.tokens(request)).decode(errors="replace")

    def tokenize(self, text: str, is_prompt: bool = True) -> list[int]:
        self._check_length(len(text))
        return self._tokenizer.tokenize(text, is_prompt=is_prompt)

    def _chat_prompt(self, messages: list[Message], request: Request) -> tuple[list[Segment], Expectation]:
        if self._system and messages[0]["role"] != "system":
            messages = [Message(role="system", content=self._system), *messages]
        chat_format = self._tools_format if request.settings.callable_tools else self._format
        marks = ImageMarks(messages)
        parts, expected = chat_format.prompt(marks.messages, request.settings, request.continues)
        return marks.segments(parts), expected

    def _tokenize_segments(self, segments: Sequence[Segment]) -> tuple[list[int], list[PlacedBlock]]:
        self._check_length(sum(len(part) for segment in segments if isinstance(segment, list) for part in segment))
        tokens: list[int] = []
        images = []
        for index, segment in enumerate(segments):
            if isinstance(segment, list):
                tokens += self._tokenize_parts(segment, is_prompt=index == 0)
                continue
            if not self._image_reader:
                raise InvalidInputError(
                    "This model cannot read images. Use a vision model, and name its projector with --mmproj FILE."
                )
            for part in self._image_reader.parts(segment.data):
                if isinstance(part, ImageBlock):
                    images.append(PlacedBlock(len(tokens), part))
                tokens += [PLACEHOLDER] * len(part.cells) if isinstance(part, ImageBlock) else part
        return tokens, images

    def _tokenize_parts(self, parts: list[str], is_prompt: bool) -> list[int]:
        if len(parts) > 1:
            return self._tokenizer.tokenize_parts(parts, is_prompt=is_prompt)
        return self._tokenizer.tokenize(parts[0], is_prompt=is_prompt)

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


def _as_text(segments: Sequence[Segment]) -> str:
    return "".join("[image]" if isinstance(segment, Image) else "".join(segment) for segment in segments)
