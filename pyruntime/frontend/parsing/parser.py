"""The one parser of every format in formats.py, for streamed and whole answers alike."""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pyruntime.frontend.parsing.arguments import read_literal, read_string, read_xml
from pyruntime.frontend.parsing.formats import CallSyntax, MessageFormat
from pyruntime.frontend.parsing.message import Delta, MessageBuilder, Prose
from pyruntime.frontend.parsing.scanner import Malformed, Reading, Scanner, marks_of
from pyruntime.frontend.tools import TOOL_NAME, read_tools

_HEADER_END = "<|message|>"
_RECIPIENT = re.compile(rf"to=(functions\.)?({TOOL_NAME.pattern})")


class MessageParser:
    """Takes the decoded output, special tokens included, in chunks of any size.

    A call enters `message` when it is complete. One that is cut short never does, though its
    deltas have gone out. The text of a malformed one becomes content.

    `constrained` says that a grammar holds the answer. After any reasoning, the output is then
    either calls or content, in which marks and special tokens are plain text. Reasoning can then
    only open with one of `added_tokens`, if they are given: the vocabulary's or, to tell a token
    from its spelling, only the one that the output starts with.
    """

    def __init__(
        self,
        message_format: MessageFormat,
        prompt_end: str,
        tools: Sequence[Mapping[str, Any]] | None = None,
        special_tokens: Iterable[str] = (),
        constrained: bool = False,
        added_tokens: Iterable[str] | None = None,
    ) -> None:
        self._format = message_format
        self._tools = read_tools(tools)
        self._syntax = message_format.calls if self._tools else None
        self._special = frozenset(special_tokens)
        self._constrained = constrained
        self._hidden_in_content = frozenset[str]() if constrained else self._special
        self._thinking = message_format.thinking
        self._builder = MessageBuilder()
        # The mark that the prompt ends with is read again, as if the model had written it.
        if thinking := message_format.open_thinking(prompt_end):
            self._scanner = Scanner(thinking[0])
        else:
            answering = message_format.starts_answer(prompt_end)
            self._scanner = Scanner(message_format.answer_start if answering else "")
            if constrained and (answering or added_tokens is not None):
                tokens = () if answering else tuple(added_tokens or ())
                self._thinking = tuple(m for m in self._thinking if m[0].startswith(tokens))
        self._reading = self._read_channels() if message_format.channel_ends else self._read()

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message so far, in OpenAI's form."""
        return self._builder.message()

    def feed(self, text: str) -> list[Delta]:
        self._scanner.add(text)
        next(self._reading, None)
        return self._builder.take_deltas()

    def finish(self) -> list[Delta]:
        """What was held back because it might have become a mark."""
        self._scanner.ended = True
        next(self._reading, None)
        self._builder.content.finish()
        return self._builder.take_deltas()

    def _read(self) -> Reading[None]:
        if self._format.leading_newline:
            if not self._constrained:
                self._builder.content.meet_mark()
            elif (yield from self._scanner.peek()) == "\n":  # the opening token may be the second
                self._thinking = self._format.thinking
        yield from self._read_thinking()
        syntax = self._syntax
        if syntax and syntax.unmarked_start is not None:
            yield from self._try_calls(syntax, syntax.unmarked_start, marked=False)
        if self._constrained:
            if syntax and not str(self._builder.content):
                yield from self._try_enforced_calls(syntax)
            yield from self._read_prose(self._builder.content)
            return
        starts = dict(zip(syntax.start_marks, syntax.starts, strict=True)) if syntax else {}
        while mark := (yield from self._read_prose(self._builder.content, *starts)):
            assert syntax
            yield from self._try_calls(syntax, starts[mark], marked=True)

    def _read_thinking(self) -> Reading[None]:
        """Reasoning comes first or not at all, so an answer is free to mention its marks."""
        closings = {f" {opening}": closing for opening, closing in self._thinking}
        if not (opening := (yield from self._scanner.take(*closings))):
            return
        ends = [closings[opening]]
        if self._syntax and self._syntax.ends_thinking:
            ends.append(self._syntax.start_marks[0])
        self._builder.reasoning.meet_mark()
        yield from self._read_prose(self._builder.reasoning, *ends)
        yield from self._scanner.take(closings[opening])
        if self._constrained:  # further newlines are the answer's own
            yield from self._skip_newlines(2)
        else:
            self._builder.content.meet_mark()

    def _skip_newlines(self, most: int) -> Reading[None]:
        for _ in range(most):
            if (yield from self._scanner.peek()) == "\n":
                self._scanner.advance(1)

    def _try_enforced_calls(self, syntax: CallSyntax) -> Reading[None]:
        """A grammar writes only the template's own start."""
        if (yield from self._scanner.measure(syntax.starts[0])) == len(syntax.starts[0]):
            yield from self._try_calls(syntax, syntax.starts[0], marked=True)

    def _read_channels(self) -> Reading[None]:
        scanner, builder, ends = self._scanner, self._builder, self._format.channel_ends
        pieces: list[str] = []
        while (yield from scanner.through(marks_of(_HEADER_END), pieces.append)):
            header = "".join(pieces)
            pieces.clear()
            recipient = _RECIPIENT.search(header)
            if recipient and not recipient[1]:  # one of the model's built-in tools, which we lack
                yield from scanner.before(marks_of(*ends), lambda text: None)
            elif recipient and self._syntax:
                yield from self._or_content(self._read_arguments(self._syntax, recipient[2]))
                yield from scanner.skip_space()
                yield from self._read_prose(builder.content, *ends)
            elif "analysis" in _RECIPIENT.sub("", header):
                yield from self._read_prose(builder.reasoning, ends[0])
            else:
                yield from self._read_prose(builder.content, *(() if self._constrained else ends))

    def _read_prose(self, prose: Prose, *ends: str) -> Reading[str | None]:
        """Read up to one of `ends`, and return it, unread. Special tokens are left out."""
        hidden = self._hidden_in_content
        if prose is self._builder.reasoning:
            hidden = _without_marks(self._special, self._format)
        marks = marks_of(*ends, tokens=hidden)
        while (mark := (yield from self._scanner.before(marks, prose.write))) and mark not in ends:
            self._scanner.advance(len(mark))
        return mark

    def _try_calls(self, syntax: CallSyntax, start: str, marked: bool) -> Reading[None]:
        """Read the calls that follow `start`. Without a mark, only an offered name makes one."""
        lead: str | None = start
        while lead is not None:
            if not (yield from self._or_content(self._read_call(syntax, lead, marked), marked)):
                return
            yield from self._scanner.take(f" {syntax.after_arguments}".rstrip(), or_cut=True)
            more = syntax.again and (yield from self._scanner.measure(f" {syntax.again}"))
            lead, marked = syntax.again if more else None, True
        yield from self._scanner.take(f" {syntax.closing}".rstrip(), or_cut=True)

    def _or_content(self, call: Reading[None], marked: bool = True) -> Reading[bool]:
        """Read a call, and say whether it was one. If not, its text is content, unless cut."""
        scanner, builder = self._scanner, self._builder
        record = scanner.record = list[str]()
        calls_begun = builder.calls_begun
        try:
            yield from call
            builder.close_call()
        except Malformed:
            if scanner.exhausted and (marked or builder.calls_begun > calls_begun):
                builder.content.meet_mark()
            else:
                builder.content.write(
                    marks_of(tokens=self._hidden_in_content).pattern.sub("", "".join(record))
                )
            return False
        finally:
            scanner.record = None
        return True

    def _read_call(self, syntax: CallSyntax, lead: str, marked: bool) -> Reading[None]:
        scanner = self._scanner
        for word in lead.split():  # one at a time, so that a false start still moves on
            yield from scanner.expect(f" {word}")
        if syntax.arguments_key:
            yield from self._read_call_object(syntax, marked)
            return
        yield from scanner.skip_space()
        name = self._checked_name((yield from scanner.span(TOOL_NAME)), marked)
        if syntax.id_mark and (yield from scanner.take(syntax.id_mark)):
            yield from scanner.span(TOOL_NAME)  # models repeat their ids, so ours replace them
        yield from scanner.expect(syntax.after_name)
        if syntax.tags and not syntax.after_name.strip():  # only a tag shows that it was a name
            yield from scanner.skip_space()
            if (yield from scanner.peek()) != syntax.tags.key_start[0]:
                raise Malformed
        yield from self._read_arguments(syntax, name)

    def _read_call_object(self, syntax: CallSyntax, marked: bool) -> Reading[None]:
        """Read {"name": ..., "arguments": ...}, with its members in any order."""
        scanner, name, written = self._scanner, "", False
        early: list[str] = []  # arguments that came before the name
        yield from scanner.expect(" {")
        while True:
            key = yield from self._read_text()
            yield from scanner.expect(" :")
            if key == "name" and not name:
                name = self._checked_name((yield from self._read_text()), marked)
            elif key in ("type", "id"):
                yield from self._read_text()
            elif key not in ("arguments", "parameters") or written or early:
                raise Malformed
            elif name:
                yield from self._read_arguments(syntax, name)
                written = True
            else:
                yield from read_literal(scanner, early.append, "{")
            if (yield from scanner.expect(" ,", " }")) == " }":
                break
        if not written:
            if self._constrained and not early:  # an enforced call always has arguments
                raise Malformed
            self._builder.open_call(self._checked_name(name, marked))
            self._builder.write_arguments("".join(early) or "{}")

    def _read_arguments(self, syntax: CallSyntax, name: str) -> Reading[None]:
        self._builder.open_call(name)
        write = self._builder.write_arguments
        if syntax.tags:
            yield from read_xml(self._scanner, write, syntax.tags, self._tools.get(name, {}))
        else:
            yield from read_literal(
                self._scanner, write, "(" if syntax.notation == "python" else "{"
            )

    def _read_text(self) -> Reading[str]:
        pieces: list[str] = []
        quote = yield from self._scanner.expect(' "', " '")
        yield from read_string(self._scanner, pieces.append, quote.strip())
        try:
            return json.loads("".join(pieces))
        except ValueError as error:
            raise Malformed from error

    def _checked_name(self, name: str, marked: bool) -> str:
        if not (TOOL_NAME.fullmatch(name) if marked else name in self._tools):
            raise Malformed
        return name


@functools.lru_cache(maxsize=32)
def _without_marks(tokens: frozenset[str], message_format: MessageFormat) -> frozenset[str]:
    """Reasoning keeps the format's own marks: a model may think about the call it will write."""
    spelled = repr(message_format)
    return frozenset(token for token in tokens if token not in spelled)
