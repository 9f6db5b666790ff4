"""How each family writes its reasoning and its tool calls. The parser and the grammars read this.

Marks are spelled as the chat templates write them, which is how a grammar enforces them.
The parser takes any white space, or none, where a mark has some.
"""

import dataclasses
from typing import Literal

from pyruntime.errors import InvalidArgument

Notation = Literal["json", "xml", "python", "gemma"]
GEMMA_QUOTE = '<|"|>'


@dataclasses.dataclass(frozen=True)
class XmlTags:
    """Arguments read: (key_start KEY key_end value_start VALUE value_end)* end."""

    key_start: str
    key_end: str
    value_start: str
    value_end: str
    end: str
    padding: str = ""  # at each end of a value, and no part of it


@dataclasses.dataclass(frozen=True)
class CallSyntax:
    """Calls read: start NAME after_name ARGUMENTS after_arguments (again NAME ...)* closing."""

    starts: tuple[str, ...]  # the template's own, then others that models write
    after_name: str = ""
    after_arguments: str = ""
    again: str | None = None  # None where a message holds one call
    closing: str = ""
    notation: Notation = "json"
    tags: XmlTags | None = None  # of the notation "xml"
    arguments_key: str | None = None  # if set, NAME to ARGUMENTS are one JSON object
    unmarked_start: str | None = None  # starts a call only as the answer's first text
    id_mark: str | None = None  # the model's own id may follow the name, after this
    ends_thinking: bool = False  # a call may come without the mark that closes the reasoning

    @property
    def start_marks(self) -> list[str]:
        """What to search for: each start, up to any white space."""
        return [start.split()[0] for start in self.starts]


@dataclasses.dataclass(frozen=True)
class MessageFormat:
    name: str
    signs: tuple[str, ...]  # a chat template that holds all of these has this format
    calls: CallSyntax | None
    thinking: tuple[tuple[str, str], ...] = (("<think>", "</think>"),)  # opening, closing
    answer_start: str = ""
    leading_newline: bool = False  # the model writes one first, even before it opens its reasoning
    # Set where every part of the output has a header that says what it is, and one of these ends.
    channel_ends: tuple[str, ...] = ()
    thinking_switch: str = "enable_thinking"  # the template's variable

    def open_thinking(self, prompt_end: str) -> tuple[str, str] | None:
        """The marks of the thinking block that the prompt ends by opening, if it does."""
        end = prompt_end.rstrip()
        return next((marks for marks in self.thinking if end.endswith(marks[0].rstrip())), None)

    def starts_answer(self, prompt_end: str) -> bool:
        """Whether the prompt ends with the mark that only the answer can follow."""
        marks = self.answer_start or tuple(closing for _, closing in self.thinking)
        return prompt_end.rstrip().endswith(marks)


def _glm_calls(gap: str) -> CallSyntax:
    """`gap` is what sets the tags apart."""
    return CallSyntax(
        starts=("<tool_call>",),
        after_name=gap,
        again=f"{gap}<tool_call>",
        notation="xml",
        tags=XmlTags(
            "<arg_key>", f"</arg_key>{gap}", "<arg_value>", f"</arg_value>{gap}", "</tool_call>"
        ),
    )


_ROWS = (
    MessageFormat(
        "gpt-oss",
        signs=("<|channel|>", "<|message|>"),
        thinking=(("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),),
        answer_start="<|channel|>final<|message|>",
        channel_ends=("<|end|>", "<|call|>", "<|return|>"),
        calls=CallSyntax(
            starts=("<|channel|>commentary to=functions.",),
            after_name=" <|constrain|>json<|message|>",
        ),
    ),
    MessageFormat(
        "gemma-4",
        signs=("<|tool_call>",),
        thinking=(("<|channel>thought\n", "<channel|>"),),
        calls=CallSyntax(
            starts=("<|tool_call>call:",),
            after_arguments="<tool_call|>",
            again="<|tool_call>call:",
            notation="gemma",
        ),
    ),
    MessageFormat(
        "deepseek-v3",
        signs=("<｜tool▁sep｜>", "```json"),
        calls=CallSyntax(
            starts=("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>",),
            after_name="\n```json\n",
            after_arguments="\n```<｜tool▁call▁end｜>",
            again="\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
            closing="<｜tool▁calls▁end｜>",
        ),
    ),
    MessageFormat(
        "deepseek-v3.1",
        signs=("<｜tool▁sep｜>",),
        thinking_switch="thinking",
        calls=CallSyntax(
            starts=("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>",),
            after_name="<｜tool▁sep｜>",
            after_arguments="<｜tool▁call▁end｜>",
            again="<｜tool▁call▁begin｜>",
            closing="<｜tool▁calls▁end｜>",
        ),
    ),
    MessageFormat(
        "mistral-v11",
        signs=("[TOOL_CALLS]", "[ARGS]"),
        thinking=(("[THINK]", "[/THINK]"), ("<think>", "</think>")),
        calls=CallSyntax(
            starts=("[TOOL_CALLS]",), id_mark="[CALL_ID]", after_name="[ARGS]", again="[TOOL_CALLS]"
        ),
    ),
    MessageFormat(
        "mistral-v3",
        signs=("[TOOL_CALLS]",),
        calls=CallSyntax(
            starts=("[TOOL_CALLS] [",), arguments_key="arguments", again=", ", closing="]"
        ),
    ),
    MessageFormat(
        "granite-3",
        signs=("<|tool_call|>", "<|start_of_role|>"),
        calls=CallSyntax(
            # The template asks for the token, but Granite 3.1 spells out a tag instead.
            starts=("<|tool_call|>[", "<tool_call>[", "<|tool_call|> [", "<tool_call> ["),
            arguments_key="arguments",
            again=", ",
            closing="]",
        ),
    ),
    MessageFormat(
        "qwen-xml",
        signs=("<tool_call>", "<function=", "<parameter="),
        calls=CallSyntax(
            starts=("<tool_call>\n<function=", "<function="),
            after_name=">\n",
            after_arguments="\n</tool_call>",
            again="\n<tool_call>\n<function=",
            notation="xml",
            tags=XmlTags("<parameter=", ">", "", "</parameter>\n", "</function>", padding="\n"),
            ends_thinking=True,
        ),
    ),
    MessageFormat(
        "glm-4.5",
        signs=("<tool_call>", "</arg_key>\n<arg_value>"),
        leading_newline=True,
        calls=_glm_calls("\n"),
    ),
    MessageFormat("glm-4.7", signs=("<tool_call>", "<arg_key>"), calls=_glm_calls("")),
    MessageFormat(
        "hermes",
        signs=("<tool_call>",),
        calls=CallSyntax(
            starts=("<tool_call>\n",),
            arguments_key="arguments",
            after_arguments="\n</tool_call>",
            again="\n<tool_call>\n",
        ),
    ),
    MessageFormat(
        "llama4",
        signs=("<|header_start|>", "tool_call"),
        calls=CallSyntax(
            starts=("<|python_start|>[",),
            unmarked_start="[",
            again=", ",
            closing="]",
            notation="python",
        ),
    ),
    MessageFormat(
        "llama3",
        signs=("<|start_header_id|>", "tool_call"),
        calls=CallSyntax(starts=("<|python_tag|>",), unmarked_start="", arguments_key="parameters"),
    ),
    MessageFormat("plain", signs=(), calls=None),
)
FORMATS = {row.name: row for row in _ROWS}


def choose_format(name: str | None, template_source: str | None) -> MessageFormat:
    """The format of that name or, without one, the first whose signs the chat template has."""
    if name is None:
        source = template_source or ""
        return next(row for row in _ROWS if all(sign in source for sign in row.signs))
    if not isinstance(name, str) or name not in FORMATS:
        raise InvalidArgument(
            f"message_format: expected one of {', '.join(sorted(FORMATS))}, got {name!r:.40}"
        )
    return FORMATS[name]
