"""The bytes that each token adds to a text.

A token's own decoding is no use for streaming: it loses part of a character, or a leading space.
"""

import contextlib
import re
from collections.abc import Iterable, Sequence

import tokenizers

_BYTE_TOKEN = re.compile("<0x([89A-F][0-9A-F])>")  # SentencePiece's name for a non-ASCII byte
# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | dict(enumerate(_UNPRINTABLE, 0x100))
_BYTE_ALPHABET = frozenset(map(chr, _BYTE_OF))
# For `translate`, which reads a list fastest. What is outside the alphabet ends up outside Latin-1.
_TO_LATIN_1 = [_BYTE_OF.get(code, 0x100) for code in range(max(_BYTE_OF) + 1)]

ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\N{REPLACEMENT CHARACTER}")


class Pieces(dict[int, bytes]):
    """Maps an id to its bytes inside a text, each worked out at its first use."""

    def __init__(self, vocabulary: tokenizers.Tokenizer, skip_special_tokens: bool = True) -> None:
        self._vocabulary = vocabulary
        added = vocabulary.get_added_tokens_decoder()
        self._added = set(added)
        self._skipped = {i for i, token in added.items() if token.special and skip_special_tokens}
        self._byte_level = self._join("Ã", "©") == "é"
        self.byte_fallback = self._join("<0xC3>", "<0xA9>") == "é"

    def is_text(self, token_id: int) -> bool:
        return self._token(token_id) is not None

    def first(self, token_id: int) -> bytes:
        """The token's bytes at the very start of a text."""
        return self._bytes(token_id)

    def joined(self, token_ids: Sequence[int]) -> bytes:
        """The bytes of many tokens. Where it can, it spares each the cost of its first use."""
        if self._byte_level and len(token_ids) > 1 and self._added.isdisjoint(token_ids):
            with contextlib.suppress(OverflowError, UnicodeEncodeError):  # negative, or not bytes
                spelling = "".join(filter(None, map(self._vocabulary.id_to_token, token_ids)))
                return spelling.translate(_TO_LATIN_1).encode("latin-1")
        return b"".join(map(self.__getitem__, token_ids))

    def text(self, token_ids: Iterable[int]) -> str:
        """The tokens as a whole text."""
        kept = [token_id for token_id in token_ids if self.is_text(token_id)]
        if not kept:
            return ""
        data = self.first(kept[0]) + self.joined(kept[1:])
        if self.byte_fallback:  # marks each byte of a broken character, and not the whole
            return data.decode(errors="surrogateescape").translate(ESCAPED_BYTES)
        return data.decode(errors="replace")

    def __missing__(self, token_id: int) -> bytes:
        piece = self[token_id] = self._bytes(token_id, "a")
        return piece

    def _token(self, token_id: int) -> str | None:
        if token_id in self._skipped or not 0 <= token_id < 2**32:
            return None
        return self._vocabulary.id_to_token(token_id)

    def _bytes(self, token_id: int, *before: str) -> bytes:
        token = self._token(token_id)
        if token is None:
            return b""
        if self._byte_level and _BYTE_ALPHABET.issuperset(token):
            spelt = token.translate(_TO_LATIN_1).encode("latin-1")
            is_plain = token_id in self._added and self._is_plain_text(token_id, spelt)
            return token.encode() if is_plain else spelt
        if self.byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return self._join(*before, token).removeprefix("".join(before)).encode()

    def _is_plain_text(self, token_id: int, spelt: bytes) -> bool:
        """Added tokens are, so their "ü" is no byte 0xFC; unless merging yields the same id."""
        if self._vocabulary.model.id_to_token(token_id) is None:
            return True
        # Some files repeat their added tokens in the vocabulary proper.
        return len(spelt) > 1 and spelt.decode(errors="ignore").encode() != spelt

    def _join(self, *tokens: str) -> str:
        decoder = self._vocabulary.decoder
        return " ".join(tokens) if decoder is None else decoder.decode(list(tokens))
