"""Anthropic's /v1/messages, and its count_tokens."""

import itertools
import json
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from pyruntime.server.blocks import Block, BlocksReply
from pyruntime.server.errors import ApiError, anthropic_error, refusal
from pyruntime.server.reply import named_event, new_id
from pyruntime.server.request import (
    Effort,
    Json,
    Positive,
    Request,
    Unsupported,
    assistant_turn,
    function_tool,
    joined_text,
    read_body,
    schema_of,
    thinking_options,
    tool_call,
    typed,
)
from pyruntime.server.service import Service

_UNSUPPORTED: Unsupported = {
    "mcp_servers": ([],),
    **dict.fromkeys(("container", "compaction", "thread", "output_config.task_budget"), ()),
}
_NAMES = {
    "prompt": "messages",
    "stop": "stop_sequences",
    "max_new_tokens": "max_tokens",
    "json_schema": "output_config.format",
    "max_thinking_tokens": "thinking.budget_tokens",
    "template_args": "chat_template_kwargs",
}
# Claude Code's first system block changes with each request, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "tool_call": ("input_json_delta", "partial_json"),
}


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None

    def function(self) -> Json:
        about = self.description or ""
        if self.input_examples:  # no template has a field for them
            about += f"\n\nExamples of input: {json.dumps(self.input_examples, ensure_ascii=False)}"
        return function_tool(self.name, about, self.input_schema, self.strict)


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def option(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        if self.name is not None:
            raise refusal("tool_choice.name", "needs the type tool")
        return "required" if self.type == "any" else self.type


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = None
    display: str | None = None


class _Turns(Struct):
    type: Literal["all", "thinking_turns"] = "thinking_turns"
    value: Positive = 1


class _Edit(Struct):
    type: str
    keep: Any = {}


class _ContextManagement(Struct):
    edits: list[_Edit] = []


class _OutputConfig(Struct):
    effort: Effort | None = None
    format: Json | None = None


class _Body(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: str | None = None
    system: str | list[Json] = ""
    max_tokens: Positive | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] = []
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    context_management: _ContextManagement | None = None
    output_config: _OutputConfig | None = None
    output_format: Json | None = None  # the older place of output_config.format
    chat_template_kwargs: Json = {}


class _ToolUse(Struct):
    id: str
    name: str
    input: Json


class _ToolResult(Struct):
    tool_use_id: str
    content: Any = ""
    is_error: bool = False


class MessagesReply(BlocksReply):
    def __init__(self, fields: Json) -> None:
        super().__init__()
        body, self._id = read_body(fields, _Body, _UNSUPPORTED), new_id("msg_")
        self._omits_thinking = bool(body.thinking and body.thinking.display == "omitted")
        if body.messages[-1].role == "assistant":
            raise refusal(
                "messages", "a prefill, or last message by the assistant, is not supported"
            )
        self.request = _request(body)

    def whole(self) -> Json:
        content = list(map(self._content, self.whole_blocks()))
        return self._message() | self._stop() | {"content": content}

    def opening(self) -> bytes:
        return named_event("message_start", message=self._message())

    def block_opening(self, block: Block) -> bytes:
        content = self._content(block)
        return named_event("content_block_start", index=block.index, content_block=content)

    def block_delta(self, block: Block, text: str) -> bytes:
        if block.kind == "reasoning" and self._omits_thinking:
            return b""
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return named_event("content_block_delta", index=block.index, delta=delta)

    def block_closing(self, block: Block) -> bytes:
        return named_event("content_block_stop", index=block.index)

    def closing(self) -> bytes:
        last = named_event("message_delta", delta=self._stop(), usage=self._usage())
        return self.close_last_block() + last + named_event("message_stop")

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", error=anthropic_error(error)["error"])

    def _content(self, block: Block) -> Json:
        if block.kind == "reasoning":
            text = "" if self._omits_thinking else block.text
            return {"type": "thinking", "thinking": text, "signature": ""}
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        arguments = block.arguments() or {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        (choice,) = self.choices
        assert choice.ending
        if choice.ending == "stop" and choice.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_string}
        return {"stop_reason": _STOP_REASONS[choice.ending], "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,  # here the two add up to the prompt
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
        }


def count_tokens(service: Service, fields: Json) -> Json:
    request = _request(read_body(fields, _Body, _UNSUPPORTED))
    return {"input_tokens": len(service.encode(request))}


def _request(body: _Body) -> Request:
    choice, output = body.tool_choice or _ToolChoice(), body.output_config or _OutputConfig()
    if output.format and body.output_format:
        raise refusal("output_format", "cannot be combined with output_config.format")
    form = output.format or body.output_format
    # Only Anthropic knows the schemas of the other types.
    tools = [tool.function() for tool in body.tools if tool.type in (None, "custom")]
    return Request(
        model=body.model,
        prompts=[_conversation(body)],
        options={
            "temperature": body.temperature,
            "top_p": body.top_p,
            "top_k": body.top_k,
            "stop": body.stop_sequences,
            "tools": tools or None,
            "tool_choice": choice.option(),
            "json_schema": schema_of(form, "output_config.format") if form else None,
            **_thinking_options(body.thinking, output.effort, body.chat_template_kwargs),
        },
        names=_NAMES,
        stream=body.stream,
        max_tokens=body.max_tokens,
        clamps_max_tokens=True,
        single_call=bool(choice.disable_parallel_tool_use),
    )


def _thinking_options(thinking: _Thinking | None, effort: str | None, template_args: Json) -> Json:
    if thinking is None:
        return thinking_options(effort, template_args)
    if thinking.type in ("enabled", "adaptive"):
        variables = {"enable_thinking": True} | template_args
        return thinking_options(effort, variables, thinking.budget_tokens)
    if thinking.budget_tokens:
        raise refusal("thinking.budget_tokens", f"cannot be combined with the type {thinking.type}")
    return thinking_options("none", template_args)


def _conversation(body: _Body) -> list[Json]:
    system, messages = body.system, list[Json]()
    if isinstance(system, list):
        system = [each for each in system if not str(each.get("text")).startswith(_BILLING_HEADER)]
    if text := joined_text(system, "system"):
        messages.append({"role": "system", "content": text})
    for index, message in enumerate(body.messages):
        content = message.content or ""
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for number, block in enumerate(blocks):
            _add_block(messages, message.role, block, f"messages[{index}].content[{number}]")
    for index, edit in enumerate(body.context_management.edits if body.context_management else ()):
        _apply_edit(messages, edit, f"context_management.edits[{index}]")
    return messages


def _apply_edit(messages: list[Json], edit: _Edit, place: str) -> None:
    if not edit.type.startswith("clear_thinking"):
        # At this wording, Claude Code stops sending the edit.
        problem = f"pyruntime does not support the {edit.type!r:.40} context management strategy"
        raise ApiError(400, problem, place)
    if edit.keep == "all" or (kept := typed(edit.keep, _Turns, f"{place}.keep")).type == "all":
        return
    runs = itertools.groupby(messages, lambda message: message["role"] == "user")
    thoughts = ([each for each in run if "reasoning_content" in each] for _, run in runs)
    for turn in list(filter(None, thoughts))[: -kept.value]:
        for message in turn:
            del message["reasoning_content"]


def _add_block(messages: list[Json], role: str, block: Json, place: str) -> None:
    match block.get("type"), role:
        case "text", _:
            text = typed(block.get("text"), str, f"{place}.text")
            if not messages or messages[-1]["role"] != role:
                messages.append({"role": role, "content": ""})
            messages[-1]["content"] = "\n\n".join(filter(None, [messages[-1]["content"], text]))
        case "thinking", "assistant":
            text = typed(block.get("thinking"), str, f"{place}.thinking")
            assistant_turn(messages)["reasoning_content"] = text
        case "redacted_thinking", "assistant":
            pass
        case "tool_use", "assistant":
            use = typed(block, _ToolUse, place)
            calls = assistant_turn(messages).setdefault("tool_calls", [])
            calls.append(tool_call(use.id, use.name, use.input))
        case "tool_result", "user":
            result = typed(block, _ToolResult, place)
            text = joined_text(result.content, f"{place}.content")
            if result.is_error and not text.startswith("Error"):  # no template has a field for it
                text = f"Error: {text}"
            messages.append({"role": "tool", "tool_call_id": result.tool_use_id, "content": text})
        case kind, _:
            raise refusal(place, f"blocks of type {kind!r:.40} are not supported from the {role}")
