"""Turns generated tokens into text as they come."""

import codecs
from collections.abc import Iterable, Sequence

from pyruntime.text.stops import StopFilter
from pyruntime.text.tokenizer import Tokenizer

_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\N{REPLACEMENT CHARACTER}")


class TextStream:
    """The text that follows a prompt. Its total does not depend on how the tokens are grouped."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Iterable[int], stop: Sequence[str] = ()
    ) -> None:
        self._pieces = tokenizer.pieces
        self._stops = StopFilter(stop)
        self._at_start = not any(map(self._pieces.is_text, prompt_ids))
        # SentencePiece marks each byte of a broken character, byte-level vocabularies the whole.
        errors = "surrogateescape" if self._pieces.byte_fallback else "replace"
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors)
        self._emitted: list[str] = []
        self.num_tokens = 0  # taken so far, up to the one that completed a stop string

    @property
    def text(self) -> str:
        """All that `push` and `finish` have returned."""
        return "".join(self._emitted)

    @property
    def stopped(self) -> bool:
        """Whether a stop string was met. The text ends before it, and later tokens are ignored."""
        return self._stops.stopped

    def push(self, token_ids: Iterable[int]) -> str:
        """The new text, less an unfinished character or what may become a stop string."""
        text = ""
        for token in token_ids:
            if self._stops.stopped:
                break
            self.num_tokens += 1
            if self._at_start:
                piece = self._pieces.first(token)
                self._at_start = not self._pieces.is_text(token)
            else:
                piece = self._pieces[token]
            text += self._filter(piece, final=False)
        self._emitted.append(text)
        return text

    def finish(self) -> str:
        """What `push` held back."""
        text = "" if self.stopped else self._filter(b"", final=True) + self._stops.flush()
        self._emitted.append(text)
        return text

    def _filter(self, piece: bytes, final: bool) -> str:
        text = self._utf8.decode(piece, final)
        return self._stops.feed(text if text.isascii() else text.translate(_ESCAPED_BYTES))
