"""Converts a checkpoint's tokenizer, and proves the result against the `tokenizers` library."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
from tokenizers import Tokenizer

from localspec.backend.vocabulary import vocabulary_of
from localspec.system import files

# llama.cpp's names for the ways to split text before merging. The first that splits `_SAMPLES` right is taken.
_SPLITTERS = (
    "smollm",
    "gpt-2",
    "llama-bpe",
    "qwen2",
    "tekken",
    "deepseek-llm",
    "deepseek-coder",
    "deepseek-v3",
    "falcon3",
)
_SAMPLES = (
    "Hello, world! It's 2,048.5 km, and I'M sure they'll've gone 1234567 times (or 12 or 100).",
    "def f(x):\n\tif x:\n        return  {'a': [1, 22, 333]}  # CamelCase/snake_case...\n\n\n    \n",
    "naïve café, Ελληνικά, русский, 龘 中文字符 こんにちは 한국어 🦜🦙 ½ €5 —\r\n",
)


def original_tokenizer(description: str) -> Any:
    """From version 1, which needs Python 3.11, a tokenizer must be compiled before it encodes."""
    tokenizer = Tokenizer.from_str(description)
    return getattr(tokenizer, "compile", lambda: tokenizer)()


class ConvertedTokenizer:
    def __init__(self, sources: Mapping[str, Path], config: dict[str, Any], scratch: Path) -> None:
        text = files.read_text(sources["tokenizer.json"])
        description = json.loads(text)
        self._config = config
        self._settings = (
            json.loads(files.read_text(sources[name])) if (name := "tokenizer_config.json") in sources else {}
        )
        self._template = self._settings.get("chat_template")
        if "chat_template.jinja" in sources:
            self._template = files.read_text(sources["chat_template.jinja"])
        elif isinstance(self._template, list):
            self._template = next((t["template"] for t in self._template if t["name"] == "default"), None)

        model = description["model"]
        if "merges" not in model:
            raise ValueError("its tokenizer is not byte-pair encoding")
        self._is_sentencepiece = bool(model.get("byte_fallback"))
        self._merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
        self._tokens = self._token_table(model["vocab"], description.get("added_tokens", []))

        original = original_tokenizer(text)
        expected = [original.encode(sample, add_special_tokens=False).ids for sample in _SAMPLES]
        self._adds_bos = original.encode("a").ids[:1] == [self._special_id("bos")]
        for variant in ("space", "no space") if self._is_sentencepiece else _SPLITTERS:
            self._variant = variant
            if self._tokenized_by_llama_cpp(scratch) == expected:
                return
        raise ValueError("llama.cpp has no tokenizer that splits text as this one does")

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_token_list([text for text, _ in self._tokens])
        writer.add_token_types([kind for _, kind in self._tokens])
        if self._is_sentencepiece:
            # llama.cpp merges the pair whose result scores highest, so a token scores by its earliest merge.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self._merges)))}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(text, len(self._merges))) for text, _ in self._tokens])
            writer.add_add_space_prefix(self._variant == "space")
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._variant)
            writer.add_token_merges([" ".join(pair) for pair in self._merges])
        for name, add in ("bos", writer.add_bos_token_id), ("eos", writer.add_eos_token_id):
            if (token := self._special_id(name)) is not None:
                add(token)
        writer.add_add_bos_token(self._adds_bos)
        if self._template:
            writer.add_chat_template(self._template)

    def _token_table(self, vocabulary: dict[str, int], added: list[Any]) -> list[tuple[str, gguf.TokenType]]:
        """Padded to the embedding's rows."""
        tokens = [(f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(self._config["vocab_size"])]
        byte_tokens = {f"<0x{byte:02X}>" for byte in range(256)} if self._is_sentencepiece else set()
        if not byte_tokens <= vocabulary.keys():
            raise ValueError("its tokenizer lacks some byte tokens")  # llama.cpp would abort on such a byte
        for text, index in vocabulary.items():
            tokens[index] = text, gguf.TokenType.BYTE if text in byte_tokens else gguf.TokenType.NORMAL
        for token in added:
            if token["content"] not in byte_tokens:
                tokens[token["id"]] = (
                    token["content"],
                    gguf.TokenType["CONTROL" if token["special"] else "USER_DEFINED"],
                )
        if len({text for text, _ in tokens}) < len(tokens):
            raise ValueError("its tokenizer has a token twice")
        return tokens

    def _special_id(self, name: str) -> int | None:
        """The tokenizer's own choice comes first: a chat model's turn ends with it."""
        named = self._settings.get(f"{name}_token")
        named = named.get("content") if isinstance(named, dict) else named
        listed = self._config.get(f"{name}_token_id")
        fallback = listed[0] if isinstance(listed, list) else listed
        return next((index for index, (text, _) in enumerate(self._tokens) if text == named), fallback)

    def _tokenized_by_llama_cpp(self, path: Path) -> list[list[int]]:
        writer = gguf.GGUFWriter(path, "llama")
        try:
            self.add_to(writer)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
        finally:
            writer.close()
        with vocabulary_of(path) as vocabulary:
            return [vocabulary.tokenize(sample, is_prompt=False) for sample in _SAMPLES]
