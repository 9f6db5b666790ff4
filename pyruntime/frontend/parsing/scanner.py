"""Reads a text that is still arriving.

A reader is a generator that yields when it needs more text. So it is written as if it had the
whole text, and its result cannot depend on where the chunks end.
"""

import functools
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

_SPACE = re.compile(r"\s+")
_MAX_LOOKAHEAD = 256  # characters; keeps the time linear in a long run of white space


class Malformed(Exception):
    """The text is not what a reader expects, or ends too soon."""


class Marks:
    """Strings to search for. The first in the text wins, and of those the longest."""

    def __init__(self, marks: Iterable[str]) -> None:
        ordered = sorted(marks, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, ordered)) or "(?!)")
        self._prefixes = {mark[:length] for mark in ordered for length in range(1, len(mark))}
        self._longest = len(ordered[0]) if ordered else 0

    def undecided_from(self, text: str, start: int) -> int:
        """Where the tail of `text` begins that more text may turn into a mark."""
        for position in range(max(start, len(text) - self._longest), len(text)):
            if text[position:] in self._prefixes:
                return position
        return len(text)


@functools.lru_cache(maxsize=256)
def marks_of(*marks: str, tokens: frozenset[str] = frozenset()) -> Marks:
    return Marks(tokens.union(marks))


class Scanner:
    def __init__(self, text: str = "") -> None:
        self._text = text
        self._position = 0
        self.ended = False  # set by the owner, once no more text will come
        self.record: list[str] | None = None  # while set, gains all that is read

    @property
    def exhausted(self) -> bool:
        return self.ended and self._position == len(self._text)

    def add(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def advance(self, count: int) -> str:
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        if self.record is not None:
            self.record.append(text)
        return text

    def peek(self, offset: int = 0) -> Reading[str]:
        """A character that is still unread, or "" past the end."""
        while self._position + offset >= len(self._text):
            if self.ended:
                return ""
            yield
        return self._text[self._position + offset]

    def measure(self, literal: str, or_cut: bool = False) -> Reading[int | None]:
        """The length of `literal` if it comes next. White space in it matches any, or none.

        With `or_cut`, the text may also end anywhere inside it.
        """
        length = 0
        for expected in literal:
            if expected.isspace():
                while length < _MAX_LOOKAHEAD and (yield from self.peek(length)).isspace():
                    length += 1
            elif (found := (yield from self.peek(length))) == expected:
                length += 1
            else:
                return length if or_cut and not found else None
        return length

    def ends_with(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next, and nothing after it."""
        length = yield from self.measure(literal)
        return length is not None and not (yield from self.peek(length))

    def take(self, *literals: str, or_cut: bool = False) -> Reading[str | None]:
        """Read the first of `literals` that comes next, and return it."""
        for literal in literals:
            if (length := (yield from self.measure(literal, or_cut))) is not None:
                self.advance(length)
                return literal
        return None

    def expect(self, *literals: str) -> Reading[str]:
        if (literal := (yield from self.take(*literals))) is None:
            yield from self.take(*literals, or_cut=True)  # leaves a cut text exhausted
            raise Malformed
        return literal

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read a run of one class of characters."""
        pieces = []
        while (yield from self.peek()) and (run := characters.match(self._text, self._position)):
            pieces.append(self.advance(len(run[0])))
        return "".join(pieces)

    def skip_space(self) -> Reading[None]:
        yield from self.span(_SPACE)

    def before(self, marks: Marks, write: Write) -> Reading[str | None]:
        """Pass on the text before the next mark, and return the mark, unread. None at the end."""
        while True:
            text, start = self._text, self._position
            stop = len(text) if self.ended else marks.undecided_from(text, start)
            match = marks.pattern.search(text, start)
            if match and match.start() < stop:
                write(self.advance(match.start() - start))
                return match[0]
            write(self.advance(stop - start))
            if self.ended:
                return None
            yield

    def through(self, marks: Marks, write: Write) -> Reading[str | None]:
        """As `before`, and read the mark too."""
        mark = yield from self.before(marks, write)
        self.advance(len(mark or ""))
        return mark
