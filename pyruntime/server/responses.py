"""OpenAI's /v1/responses, without state: each request brings its whole conversation."""

import itertools
from typing import Any

from msgspec import Struct

from pyruntime.server.blocks import Block, BlocksReply
from pyruntime.server.errors import ApiError, openai_error, refusal
from pyruntime.server.openai import NAMES, UNSUPPORTED, SamplingBody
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

_UNSUPPORTED: Unsupported = {
    **UNSUPPORTED,
    **dict.fromkeys(("previous_response_id", "conversation", "prompt", "structured_outputs"), ()),
    **dict.fromkeys(("reasoning.summary", "reasoning.generate_summary"), ("auto",)),
    "reasoning.context": ("auto",),
    "reasoning.mode": ("standard",),
    "text.verbosity": ("medium",),
    "context_management": ([],),
    "prompt_cache_options.prewarm": (False,),
    **dict.fromkeys(("store", "background"), (False,)),
    "truncation": ("disabled",),
    "top_logprobs": (0,),
}
_NAMES = NAMES | {
    "messages": "input",
    "prompt": "input",
    "max_new_tokens": "max_output_tokens",
    "json_schema": "text.format",
    "max_thinking_tokens": "reasoning.effort",
}
# For each kind of block: the prefix of its item's id, and the name of its events.
_ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "tool_call": "fc_"}
_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "tool_call": "function_call_arguments",
}


class _Reasoning(Struct):
    effort: Effort | None = None


class _Text(Struct):
    format: Json | None = None


class _Body(SamplingBody, kw_only=True):
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    metadata: Json | None = None
    chat_template_kwargs: Json = {}


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    tools: list[Json] = []  # of a namespace


class _Call(Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str = ""


class _Result(Struct):
    call_id: str
    output: Any = ""


class ResponsesReply(BlocksReply):
    def __init__(self, fields: Json) -> None:
        super().__init__()
        if "output_text.logprobs" in str(fields.get("include")):
            raise refusal("include", "this route gives no log probs")
        self._body = body = read_body(fields, _Body, _UNSUPPORTED)
        self._id, self._sequence_numbers = new_id("resp_"), itertools.count()
        self._namespaced: dict[str, Json] = {}  # by the name that the model sees
        tools = self._functions(body.tools, "tools")
        form = body.text and body.text.format
        effort = body.reasoning.effort if body.reasoning else None
        self.request = Request(
            model=body.model,
            prompts=[_conversation(body)],
            options={
                **body.options(),
                **thinking_options(effort, body.chat_template_kwargs),
                "tools": tools or None,
                "tool_choice": body.tool_choice,
                "json_schema": schema_of(form, "text.format") if form else None,
            },
            names=_NAMES,
            stream=body.stream,
            max_tokens=body.max_output_tokens,
            clamps_max_tokens=True,
            single_call=not body.parallel_tool_calls,
        )

    def whole(self) -> Json:
        return self._finished(self.whole_blocks())

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return b"".join(self._event(kind, response=response) for kind in ("created", "in_progress"))

    def block_opening(self, block: Block) -> bytes:
        item = self._item(block) | {"status": "in_progress"}
        parts, place = item.get("content", ()), self._place(block)
        empty = item | {"content": []} if parts else item
        return self._event("output_item.added", output_index=block.index, item=empty) + b"".join(
            self._event("content_part.added", **place, part=part) for part in parts
        )

    def block_delta(self, block: Block, text: str) -> bytes:
        return self._text_event(block, "delta", delta=text)

    def block_closing(self, block: Block) -> bytes:
        item = self._item(block)
        if block.kind == "tool_call":
            events = self._text_event(block, "done", name=item["name"], arguments=block.text)
        else:
            events = self._text_event(block, "done", text=block.text)
            events += self._event(
                "content_part.done", **self._place(block), part=item["content"][0]
            )
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def closing(self) -> bytes:
        response = self._finished(self.blocks)
        return self.close_last_block() + self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> bytes:
        """Codex looks for the first event, and the openai package raises at the second."""
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        cause = {"code": code, "message": error.message}
        failed = self._event("failed", response=self._response("failed") | {"error": cause})
        fields = {**cause, "param": None, **openai_error(error)}
        return failed + named_event("error", sequence_number=next(self._sequence_numbers), **fields)

    def _functions(self, tools: list[Json], place: str, namespace: str = "") -> list[Json]:
        """Namespaces are flattened. Hosted tools, which only OpenAI could run, are left out."""
        functions = []
        for index, fields in enumerate(tools):
            tool = typed(fields, _Tool, where := f"{place}[{index}]")
            if tool.type == "namespace":
                inner = self._functions(tool.tools, f"{where}.tools", tool.name)
                if inner and tool.description:  # said once, where the namespace begins
                    first = inner[0]["function"]
                    about = f"{tool.name}: {tool.description}\n\n{first['description']}"
                    first["description"] = about.rstrip()
                functions += inner
            elif tool.type == "function":
                name = _flat_name(namespace, tool.name)
                if namespace:
                    self._namespaced[name] = {"namespace": namespace, "name": tool.name}
                functions.append(
                    function_tool(name, tool.description, tool.parameters, tool.strict)
                )
            elif tool.type == "custom":
                raise refusal(where, "custom tools are not supported; use a function")
        return functions

    def _event(self, kind: str, **fields: Any) -> bytes:
        number = next(self._sequence_numbers)
        return named_event(f"response.{kind}", sequence_number=number, **fields)

    def _text_event(self, block: Block, stage: str, **fields: Any) -> bytes:
        if block.kind == "content":
            fields["logprobs"] = []
        return self._event(f"{_EVENTS[block.kind]}.{stage}", **self._place(block), **fields)

    def _place(self, block: Block) -> Json:
        place = {"item_id": _ID_PREFIXES[block.kind] + block.id, "output_index": block.index}
        return place if block.kind == "tool_call" else place | {"content_index": 0}

    def _item(self, block: Block) -> Json:
        item: Json = {"id": _ID_PREFIXES[block.kind] + block.id, "status": "completed"}
        if block.kind == "reasoning":
            part: Json = {"type": "reasoning_text", "text": block.text}
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        if block.kind == "content":
            part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        if block.arguments() is None:
            item["status"] = "incomplete"
        call = {"type": "function_call", "call_id": block.call_id, "arguments": block.text}
        return item | call | self._namespaced.get(block.name or "", {"name": block.name})

    def _finished(self, blocks: list[Block]) -> Json:
        is_cut, usage = self.choices[0].ending == "length", self.usage()
        return self._response("incomplete" if is_cut else "completed") | {
            "output": list(map(self._item, blocks)),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }

    def _response(self, status: str) -> Json:
        echoed = ("instructions", "max_output_tokens", "temperature", "top_p", "metadata")
        about_tools = ("tools", "tool_choice", "parallel_tool_calls")
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": [],
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **{name: getattr(self._body, name) for name in (*echoed, *about_tools)},
        }


def _flat_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _conversation(body: _Body) -> list[Json]:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not items:
        raise refusal("input", "expected at least one item")
    messages: list[Json] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    for index, item in enumerate(items):
        _add_item(messages, item, f"input[{index}]")
    return messages


def _add_item(messages: list[Json], item: Json, place: str) -> None:
    match item.get("type") or "message":
        case "message":
            role = typed(item.get("role"), str, f"{place}.role")
            text = joined_text(item.get("content"), f"{place}.content")
            if role == "assistant":
                assistant_turn(messages)["content"] += text
            else:
                messages.append({"role": role, "content": text})
        case "reasoning":
            parts = item.get("content") or item.get("summary") or ""
            if text := joined_text(parts, f"{place}.content"):
                assistant_turn(messages)["reasoning_content"] = text
        case "function_call":
            call = typed(item, _Call, place)
            made = tool_call(call.call_id, _flat_name(call.namespace, call.name), call.arguments)
            assistant_turn(messages).setdefault("tool_calls", []).append(made)
        case "function_call_output":
            result = typed(item, _Result, place)
            text = joined_text(result.output, f"{place}.output")
            messages.append({"role": "tool", "tool_call_id": result.call_id, "content": text})
        case kind:
            raise refusal(place, f"items of type {kind!r:.40} are not supported")
