"""From text and conversations to token ids. stream.py goes the other way."""

import functools
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyruntime.errors import InvalidArgument
from pyruntime.text.pieces import Pieces
from pyruntime.text.vocabulary import has_vocabulary, read_vocabulary

if TYPE_CHECKING:
    from pyruntime.text.chat import ChatTemplate

_SURROGATE = re.compile("[\ud800-\udfff]")
# Texts that seldom merge with what follows them.
_SEPARATORS = ("\n", "0")


class Tokenizer:
    """The tokenizer and the chat template of a checkpoint's folder."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)
        self._vocabulary = read_vocabulary(self._folder)
        self.pieces = Pieces(self._vocabulary)

    @staticmethod
    def exists_in(folder: str | os.PathLike[str]) -> bool:
        return has_vocabulary(Path(folder))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_text("prompt", text)
        return self._vocabulary.encode(text, add_special_tokens=add_special_tokens).ids

    def word_forms(self, word: str) -> list[list[int]]:
        """The tokens of `word` at the start of a text, after a space, and after anything else."""
        check_text("bad_words", word)
        bare = word.removeprefix(" ") or word
        start = self.encode(bare, add_special_tokens=False)
        if not start:
            raise InvalidArgument(f"bad_words: expected a word of at least one token, got {word!r}")
        forms = [start, self._encode_inside(bare), self._encode_inside(f" {bare}")]
        return [list(form) for form in dict.fromkeys(map(tuple, forms)) if form]

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], template_args: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The conversation in the checkpoint's template, ready for the assistant's answer."""
        text = self._chat_template.render(messages, template_args)
        check_text("messages", text)
        return self.encode(text, add_special_tokens=False)

    @functools.cached_property
    def _chat_template(self) -> "ChatTemplate":
        from pyruntime.text.chat import ChatTemplate  # Jinja is slow to import

        return ChatTemplate(self._folder)

    def _encode_inside(self, text: str) -> list[int]:
        """Encode without the space that SentencePiece puts before a whole text."""
        for separator in _SEPARATORS:
            lead = self.encode(separator, add_special_tokens=False)
            ids = self.encode(separator + text, add_special_tokens=False)
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
        return self.encode(text, add_special_tokens=False)


def check_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise InvalidArgument(f"{name}: expected text, got {reprlib.repr(text)}")
    if surrogate := _SURROGATE.search(text):
        raise InvalidArgument(
            f"{name}: expected valid Unicode, got the lone surrogate {surrogate[0]!r}"
        )
