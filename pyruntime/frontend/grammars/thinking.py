"""The grammar of the thinking block, with its budget."""

from pyruntime.errors import InvalidArgument
from pyruntime.frontend.grammars.lark import Lark, one_of
from pyruntime.frontend.parsing.formats import MessageFormat


def binding_budget(budget: int | None, max_new_tokens: int) -> int | None:
    """`budget`, unless the output would end by the closing mark that it forces."""
    return budget if budget is not None and budget + 1 < max_new_tokens else None


def write_thinking(
    lark: Lark, row: MessageFormat, prompt_end: str, may_open: bool, budget: int | None
) -> str:
    """Free text up to the closing mark, if the prompt has opened a block or the model may."""
    if marks := row.open_thinking(prompt_end):
        return _rest(lark, row, marks[1], budget)
    if budget is not None and not may_open:
        raise InvalidArgument(
            "max_thinking_tokens: expected messages, or a prompt that opens a thinking block"
        )
    if not may_open or row.starts_answer(prompt_end):
        return ""
    # A model that thinks has a token for it. Any other must not find a way around the grammar.
    blocks = [
        f"{lark.literal(opening)} {_rest(lark, row, closing, budget)}"
        for opening, closing in row.thinking
        if lark.starts_with_token(opening)
    ]
    if blocks and row.leading_newline:
        return rf'("\n"? {one_of(blocks)})?'
    return f"{one_of(blocks)}?" if blocks else ""


def _rest(lark: Lark, row: MessageFormat, closing: str, budget: int | None) -> str:
    # The parser sees text, so the reasoning may not spell out what would end it there.
    ends = [row.channel_ends[0] if row.channel_ends else closing]
    if row.calls and row.calls.ends_thinking:
        ends.append(row.calls.start_marks[0])
    if budget is None:
        block = lark.free_text(closing, ends)
    elif budget == 0:
        block = lark.literal(closing)
    elif lark.starts_with_token(closing):
        block = f"{lark.text(ends, max_tokens=budget)} {lark.literal(closing)}"
    else:  # a spelled mark is one terminal with the text before it, so the limit would cut both
        raise InvalidArgument(
            f"max_thinking_tokens: cannot be enforced, since the model has no token for {closing}"
        )
    return rf"{block} /\n{{1,2}}/?"
