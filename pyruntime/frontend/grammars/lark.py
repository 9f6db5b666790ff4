"""Writes a grammar in llguidance's dialect of Lark."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_ANY = "/(?s:.*)/"
_SPACE = r"/[\s\x1c-\x1f]*/"  # as the parser sees it
# One line break and its indent. Given more, a model may fill its whole answer with them.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \n\t][ \t]{0,40}"}
_REGEX_SYNTAX = re.compile(r"[][\\.+*?(){}|^$]")
_MARK = re.compile(r"(<[^<>\s]+>|\[/?\w+\])")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def terminal(pattern: str) -> str:
    """A terminal in which \\d and \\w are ASCII, as they are in a JSON schema's patterns."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def any_of_texts(texts: Iterable[str]) -> str:
    """One terminal for all: each terminal takes a place in the parser's limited rows."""
    return terminal("|".join(_REGEX_SYNTAX.sub(r"\\\g<0>", text) for text in texts))


def json_value(schema: Mapping[str, Any]) -> str:
    """Our options replace the schema's own, which could turn enforcement off."""
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, ensure_ascii=False)


def one_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _text(avoiding: Sequence[str], not_starting: Sequence[str]) -> str:
    bans = [
        f"~({before} {one_of(map(quoted, marks))} {_ANY})"
        for before, marks in ((_ANY, avoiding), (_SPACE, not_starting))
        if marks
    ]
    return " & ".join([_ANY, *bans])


class Lark:
    """A grammar's rules so far. The methods return expressions for use in further rules."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._rules: list[str] = []
        self._texts: dict[tuple[str, str], str] = {}
        self.size = 0
        self._names = itertools.count()

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def new_name(self) -> str:
        return f"rule{next(self._names)}"

    def rule(self, body: str, name: str | None = None) -> str:
        name = name or self.new_name()
        self._rules.append(f"{name}: {body}")
        self.size += len(body)
        return name

    def starts_with_token(self, text: str) -> bool:
        mark = _MARK.match(text)
        return bool(mark and mark[0] in self._added_tokens)

    def spells_token(self, text: str) -> bool:
        return any(mark in self._added_tokens for mark in _MARK.findall(text))

    def literal(self, text: str) -> str:
        """Text of a format. Its added tokens go by id, since no quoted string matches them."""
        parts: list[str] = []
        plain = ""
        for piece in _MARK.split(text):
            if _MARK.fullmatch(piece) and piece in self._added_tokens:
                parts += [quoted(plain)] * bool(plain) + [f"<[{self._added_tokens[piece]}]>"]
                plain = ""
            else:
                plain += piece
        return " ".join(parts + [quoted(plain)] * bool(plain))

    def fixed_text(self, text: str, end: str) -> str:
        """The caller's `text`, in which marks are spelled out, and then the format's `end`."""
        if not self.starts_with_token(end):
            return quoted(text + end)
        return f"{quoted(text) if text else ''} {self.literal(end)}"

    def other_tokens(self, marks: Sequence[str]) -> str:
        """Any added token that looks like a mark, and has no part in `marks`. Empty if none has."""
        ids = sorted(
            token
            for text, token in self._added_tokens.items()
            if _MARK.fullmatch(text) and not any(text in mark or mark in text for mark in marks)
        )
        groups = itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0])
        runs = [[token for _, token in group] for _, group in groups]
        return f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>" if ids else ""

    def text(
        self, avoiding: Sequence[str], not_starting: Sequence[str] = (), max_tokens: int = 0
    ) -> str:
        """Any text that holds none of `avoiding`, and starts with none of `not_starting`."""
        name = self._terminal(_text(avoiding, not_starting))
        if max_tokens:
            body, name = name, self.new_name()
            self.rule(body, f"{name}[max_tokens={max_tokens}]")
        return name

    def free_text(self, end: str, avoiding: Sequence[str], not_starting: Sequence[str] = ()) -> str:
        """Such a text, and then `end`."""
        return self._through(_text(avoiding, not_starting), end)

    def matching_text(self, end: str, patterns: Iterable[str]) -> str:
        """Text that matches all of `patterns`, up to the first `end`.

        It cannot avoid marks too: that and a length limit together exhaust the lexer.
        """
        return self._through(" & ".join(map(terminal, patterns)), end)

    def _terminal(self, text: str) -> str:
        if (text, "") not in self._texts:
            self._texts[text, ""] = self.rule(text, self.new_name().upper())
        return self._texts[text, ""]

    def _through(self, text: str, end: str) -> str:
        if (text, end) not in self._texts:
            name = self._terminal(text)
            if self.starts_with_token(end):
                name = self.rule(f"{name} {self.literal(end)}")
            else:  # one terminal, or the text would swallow the start of the end
                body, name = f"{name} {quoted(end)}", self.new_name()
                self.rule(body, f"{name}[lazy]")
            self._texts[text, end] = name
        return self._texts[text, end]
