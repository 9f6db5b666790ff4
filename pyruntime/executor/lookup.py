"""Prompt lookup: guess that the context goes on as it did after its last few tokens before."""

from collections.abc import Sequence

_NGRAM_SIZES = (3, 2)  # longer matches first; a single token is a poor guide


class NgramIndex:
    """Follows one growing list of tokens, at a constant cost for each."""

    def __init__(self) -> None:
        self._latest_end: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def continuation(self, tokens: Sequence[int], most: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            for size in _NGRAM_SIZES:
                if end >= size:
                    self._latest_end[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        for size in _NGRAM_SIZES:
            if start := self._latest_end.get(tuple(tokens[-size:])):
                # A match near the end is a loop, which the guess goes round again.
                period = len(tokens) - start
                return [tokens[start + offset % period] for offset in range(most)]
        return []
