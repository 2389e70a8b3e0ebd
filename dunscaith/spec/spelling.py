"""Suggests the known word that a misspelt word was probably meant to be."""

from collections.abc import Collection
from difflib import get_close_matches

_LONGEST_WORD = 40


def closest(word: object, words: Collection[str]) -> str | None:
    if not isinstance(word, str) or len(word) > _LONGEST_WORD:
        return None
    by_lower_case = {known.lower(): known for known in words}
    matches = get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: object, words: Collection[str]) -> str:
    """Return the remedy for a word that is not one of `words`."""
    if meant := closest(word, words):
        return f'did you mean "{meant}"?'
    return f"write one of {', '.join(words)}"


def one_of(word: object, words: Collection[str]) -> str:
    if not isinstance(word, str) or word not in words:
        raise ValueError(suggest(word, words))
    return word
