"""Turns a call's arguments into JSON text as they arrive, whatever their notation."""

import json
import re
import sys
from collections.abc import Mapping
from typing import Any

from pyruntime.frontend.parsing.fitting import fits
from pyruntime.frontend.parsing.formats import GEMMA_QUOTE, XmlTags
from pyruntime.frontend.parsing.scanner import Malformed, Reading, Scanner, Write, marks_of
from pyruntime.frontend.tools import JSON_TYPES, parameter_schema, parameter_types, schema_types

XML_KEY = re.compile(r"[^<>\n]+")

_WORD = re.compile(r"""[^][{}(),:='"<`]+""")  # a number, a constant, or a key without quotes
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_HEX = re.compile("[0-9a-fA-F]")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_QUOTES = ('"""', '"', "'''", "'", GEMMA_QUOTE)
_PUNCTUATION = {",": ", ", ":": ": ", "=": ": "}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_ESCAPES = {"'": "'"} | {letter: f"\\{letter}" for letter in '"\\/bfnrtu'}
_PYTHON_ESCAPE_DIGITS = {"x": 2, "U": 8}


def read_literal(scanner: Scanner, write: Write, opener: str) -> Reading[None]:
    """Read brackets and all in them, in JSON, Python's notation or Gemma's, which never clash.

    The outer brackets become an object's. Whoever joins the pieces checks that they are JSON.
    """
    yield from scanner.expect(f" {opener}")
    write("{")
    brackets = [(_CLOSERS[opener], "}")]  # how each open one closes, here and in JSON
    comma = ""  # held back, since Python allows one before a closing bracket
    while brackets:
        word = (yield from scanner.span(_WORD)).strip()
        mark = yield from scanner.peek()
        if mark in _PUNCTUATION or mark in _CLOSERS or mark == brackets[-1][0]:
            scanner.advance(1)
        else:
            mark = yield from scanner.expect(*_QUOTES)
        if word or mark != brackets[-1][0]:
            write(comma)
        comma = ""
        if word:
            write(_quoted(word) if mark in (":", "=") else _scalar(word))
        if mark == ",":
            comma = _PUNCTUATION[mark]
        elif mark in _PUNCTUATION:
            write(_PUNCTUATION[mark])
        elif mark in _QUOTES:
            yield from read_string(scanner, write, mark)
        elif mark in _CLOSERS:
            opening, closing = "{}" if mark == "{" else "[]"
            write(opening)
            brackets.append((_CLOSERS[mark], closing))
        else:
            write(brackets.pop()[1])


def read_string(scanner: Scanner, write: Write, quote: str) -> Reading[None]:
    """Read the rest of a string that `quote` has opened."""
    marks = marks_of(quote) if quote == GEMMA_QUOTE else marks_of(quote, "\\")
    write('"')
    while (mark := (yield from scanner.through(marks, _escaping(scanner, write)))) == "\\":
        write((yield from _read_escape(scanner)))
    if mark is None:
        raise Malformed
    write('"')


def read_xml(
    scanner: Scanner, write: Write, tags: XmlTags, parameters: Mapping[str, Any]
) -> Reading[None]:
    """Read keys and values between tags. The values are bare text, typed by the schema."""
    write("{")
    comma = ""
    while (yield from scanner.expect(f" {tags.key_start}", f" {tags.end}")) != f" {tags.end}":
        key = yield from scanner.span(XML_KEY)
        yield from scanner.expect(f"{tags.key_end} {tags.value_start}".rstrip())
        write(f"{comma}{_quoted(key)}: ")
        comma = ", "
        if parameter_types(parameters, key) == {"string"}:
            write('"')
            yield from _read_xml_value(scanner, _escaping(scanner, write), tags)
            write('"')
        else:
            pieces: list[str] = []
            yield from _read_xml_value(scanner, pieces.append, tags)
            write(_typed("".join(pieces), parameter_schema(parameters, key), parameters))
    write("}")


def _read_xml_value(scanner: Scanner, write: Write, tags: XmlTags) -> Reading[None]:
    """All white space but the padding belongs to the value.

    Models sometimes leave one unclosed. With padding, a line that starts the next thing ends it
    too. Without, only the call's closing tag does, and only as the last of the output.
    """
    closing, followers, padding = tags.value_end.rstrip(), (tags.key_start, tags.end), tags.padding
    if padding and (yield from scanner.peek()) == padding:
        scanner.advance(1)
    ends = marks_of(closing, *(padding + tag for tag in (closing, *followers)))
    while mark := (yield from scanner.before(ends, write)):
        is_closed = mark.endswith(closing)
        if not is_closed and (padding or (yield from scanner.ends_with(f"{tags.end} "))):
            return
        scanner.advance(len(mark))
        for follower in followers if is_closed else ():
            if (yield from scanner.measure(f" {follower}", or_cut=True)) is not None:
                return
        write(mark)  # the value only mentions the tag
    raise Malformed


def _typed(text: str, schema: Any, root: Mapping[str, Any]) -> str:
    """`text` as a value of one of the schema's other types, unless only a string fits."""
    types = schema_types(schema, root) - {"string"}
    scanner, pieces = Scanner(f"(value={text})"), list[str]()
    scanner.ended = True
    try:
        next(read_literal(scanner, pieces.append, "("), None)
        (value,) = json.loads("".join(pieces)).values()
        is_typed = scanner.exhausted and JSON_TYPES[type(value)] in types
        if is_typed and (fits(value, schema, root) or not fits(text, schema, root)):
            return "".join(pieces).removeprefix('{"value": ').removesuffix("}")
    except (Malformed, ValueError, RecursionError):
        pass
    return _quoted(text)


def _read_escape(scanner: Scanner) -> Reading[str]:
    letter = yield from scanner.peek()
    scanner.advance(1)
    if letter in _ESCAPES:
        return _ESCAPES[letter]
    digits, count = "", _PYTHON_ESCAPE_DIGITS.get(letter, 0)
    while len(digits) < count and _HEX.match((yield from scanner.peek())):
        digits += scanner.advance(1)
    if count and len(digits) == count and int(digits, 16) <= sys.maxunicode:
        return json.dumps(chr(int(digits, 16)))[1:-1]
    return _quoted(f"\\{letter}{digits}")[1:-1]  # as in Python, an unknown escape is plain text


def _scalar(word: str) -> str:
    word = _PYTHON_CONSTANTS.get(word, word)
    if not _SCALAR.fullmatch(word):
        raise Malformed
    return word


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaping(scanner: Scanner, write: Write) -> Write:
    """For the inside of a string. What comes only with the end is part of a cut closing mark."""
    return lambda text: scanner.exhausted or write(_quoted(text)[1:-1])
