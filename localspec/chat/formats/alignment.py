"""Compares rendered texts by whole tags and words."""

import itertools

from localspec.chat.formats.markup import atoms


def common_start(first: str, second: str) -> str:
    return "".join(_shared(atoms(first), atoms(second)))


def common_end(first: str, second: str) -> str:
    return "".join(reversed(_shared(atoms(first)[::-1], atoms(second)[::-1])))


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [atom for atom, _ in pairs]
