"""OpenAI's /v1/chat/completions."""

import itertools
from typing import Annotated

from msgspec import Meta

from pyruntime.frontend.parsing import Delta
from pyruntime.server.choice import Choice, Update
from pyruntime.server.errors import refusal
from pyruntime.server.openai import UNSUPPORTED, ChoicesReply, SharedBody, TopCount, finite
from pyruntime.server.request import (
    Effort,
    Json,
    Positive,
    Request,
    Unsupported,
    read_body,
    thinking_options,
    tool_call,
)

_UNSUPPORTED: Unsupported = {
    **UNSUPPORTED,
    "modalities": (["text"], []),
    "verbosity": ("medium",),
    "prediction": (),
    **dict.fromkeys(("functions", "documents"), ([],)),
    **dict.fromkeys(("store", "echo", "continue_final_message", "add_special_tokens"), (False,)),
    **dict.fromkeys(("audio", "function_call", "web_search_options", "chat_template"), ()),
}


class _Body(SharedBody, kw_only=True):
    messages: Annotated[list[Json], Meta(min_length=1)]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Json] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking_token_budget: int | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: Json) -> None:
        super().__init__(body := read_body(fields, _Body, _UNSUPPORTED))
        if body.top_logprobs and not body.logprobs:
            raise refusal("top_logprobs", "needs logprobs to be true")
        budget = body.thinking_token_budget
        thinking = thinking_options(body.reasoning_effort, body.chat_template_kwargs, budget)
        if not body.add_generation_prompt:
            thinking["template_args"]["add_generation_prompt"] = False
        tools = {"tools": body.tools or None, "tool_choice": body.tool_choice}
        self.request = Request(
            model=body.model,
            prompts=[list(map(_with_reasoning, body.messages))],
            options=body.options() | tools | thinking,
            names=body.names(),
            stream=body.stream,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            top_log_probs=body.top_logprobs if body.logprobs else None,
            single_call=not body.parallel_tool_calls,
        )

    def whole_choice(self, choice: Choice) -> Json:
        message = choice.message | {"refusal": None}
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]
        return {"message": message, "logprobs": self._log_probs(choice, slice(choice.num_tokens))}

    def opening(self) -> bytes:
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return b"".join(
            self.chunk({"index": choice.index, **first, "finish_reason": None})
            for choice in self.choices
        )

    def chunk_choice(self, update: Update) -> Json | None:
        log_probs = self._log_probs(update.choice, update.tokens)
        if update.deltas or update.choice.ending or log_probs or self._with_token_ids:
            return {"delta": _joined(update.deltas), "logprobs": log_probs}
        return None

    def _log_probs(self, choice: Choice, tokens: slice) -> Json | None:
        if (count := self.request.top_log_probs) is None:
            return None
        without_end = slice(tokens.start, min(tokens.stop, len(choice.receiver.tokens)))
        content = [
            self._entry(token, log_prob)
            | {
                "top_logprobs": [
                    self._entry(*each) for each in itertools.islice(top.items(), count)
                ]
            }
            for token, log_prob, top in choice.log_probs[without_end]
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, log_prob: float) -> Json:
        data = self.token_bytes(token)
        text = data.decode(errors="replace")
        return {"token": text, "logprob": finite(log_prob), "bytes": list(data)}


def _with_reasoning(message: Json) -> Json:
    """Clients send back either of the two fields that we write, and templates read this one."""
    if message.get("reasoning") and not message.get("reasoning_content"):
        return message | {"reasoning_content": message["reasoning"]}
    return message


def _joined(deltas: list[Delta]) -> Json:
    joined: Json = {}
    for delta in deltas:
        if delta.kind == "content":
            joined["content"] = joined.get("content", "") + delta.text
        elif delta.kind == "reasoning":
            text = joined.get("reasoning", "") + delta.text
            joined["reasoning"] = joined["reasoning_content"] = text
        else:
            calls = joined.setdefault("tool_calls", [])
            if delta.id and delta.name:
                calls.append({"index": delta.index, **tool_call(delta.id, delta.name, delta.text)})
            elif calls:  # some clients cannot take two entries for one call in a chunk
                calls[-1]["function"]["arguments"] += delta.text
            else:
                calls.append({"index": delta.index, "function": {"arguments": delta.text}})
    return joined
