"""Whether two files mean the same by their token ids."""

from gguf import TokenType

from localspec.backend.header import Header

MAX_PADDING = 512
_TEXT_TYPES = (TokenType.NORMAL, TokenType.BYTE)


def token_difference(target: Header, draft: Header) -> str | None:
    """Why the two cannot share token ids, if they cannot. Padding and special tokens may differ."""
    if abs(target.vocabulary_size - draft.vocabulary_size) > MAX_PADDING:
        return f"{draft.vocabulary_size:,} tokens against {target.vocabulary_size:,}"
    pair = draft, target
    if draft.array_bytes("tokenizer.ggml.tokens") == target.array_bytes("tokenizer.ggml.tokens"):
        return None
    texts = [header.array("tokenizer.ggml.tokens") for header in pair]
    kinds = [
        header.array("tokenizer.ggml.token_type") or [TokenType.NORMAL] * header.vocabulary_size for header in pair
    ]
    for token, (ours, theirs, our_kind, their_kind) in enumerate(zip(*texts, *kinds, strict=False)):
        if ours != theirs and our_kind in _TEXT_TYPES and their_kind in _TEXT_TYPES:
            return f"token {token} differs"
    return None
