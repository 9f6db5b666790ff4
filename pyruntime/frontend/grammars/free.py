"""The grammar of a free answer, for when only the thinking or the calls are held to something.

It keeps out of the text whatever the parser would take for a call or for more thinking.
"""

from collections.abc import Mapping
from typing import Any

from pyruntime.frontend.grammars.calls import write_calls
from pyruntime.frontend.grammars.lark import Lark, one_of
from pyruntime.frontend.parsing.formats import MessageFormat

_PREAMBLE = "<|channel|>commentary<|message|>"  # what gpt-oss tells the user before a call


def write_free_answer(
    lark: Lark, row: MessageFormat, prompt_end: str, tools: Mapping[str, Any]
) -> str:
    """Text, and then perhaps calls. `tools` has None for each whose arguments are free."""
    if row.channel_ends:
        return _channels(lark, row, prompt_end, tools)
    syntax = row.calls if any(tools.values()) else None
    marks = syntax.start_marks if syntax else []
    openings = [opening.split()[0] for opening, _ in row.thinking]
    if syntax and syntax.unmarked_start is not None:
        openings.append(syntax.unmarked_start or "{")
    calls = write_calls(lark, syntax, tools, several=True, with_start=False) if syntax else ""

    def last_text(not_starting: list[str]) -> str:
        text = lark.text(marks, not_starting)
        if not syntax:
            return text
        leads = one_of(lark.free_text(start, marks, not_starting) for start in syntax.starts)
        return f"({text} | {leads} {calls})"

    answers = [last_text(openings)]
    # No terminal matches a special token, so those that mean nothing here are listed.
    if token := lark.other_tokens([*marks, *(mark for pair in row.thinking for mark in pair)]):
        texts = f"{lark.text(marks, openings)} {token} ({lark.text(marks)} {token})*"
        answers.append(f"{texts} {last_text([])}")
    if syntax and syntax.unmarked_start is not None:
        answers.append(f"{lark.literal(syntax.unmarked_start)} {calls}")
    return one_of(answers)


def _channels(lark: Lark, row: MessageFormat, prompt_end: str, tools: Mapping[str, Any]) -> str:
    """Any header may open more thinking, so even calls with free arguments are spelled out."""
    text = lark.text(row.channel_ends)
    if row.starts_answer(prompt_end):
        return text
    answers = [f"{lark.literal(row.answer_start)} {text}"]
    if tools and row.calls:
        answers.append(write_calls(lark, row.calls, tools, several=True))
    preamble = lark.free_text(row.thinking[0][1], row.channel_ends)
    return f"({lark.literal(_PREAMBLE)} {preamble})? {one_of(answers)}"
