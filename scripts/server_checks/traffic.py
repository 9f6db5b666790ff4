"""Valid requests of every protocol, and how to tell that an answer is complete."""

import json
from random import Random
from typing import Any

Json = dict[str, Any]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
GENERATING = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
COUNTING = {
    "/tokenize": "count",
    "/detokenize": "prompt",
    f"{MESSAGES}/count_tokens": "input_tokens",
}
LENGTH_FIELDS = dict.fromkeys(GENERATING, "max_tokens") | {RESPONSES: "max_output_tokens"}
_SYSTEM = "You are terse. Answer in a word or two."  # longer than a page, so the cache is hit


def any_request(random: Random) -> tuple[str, Json]:
    path = random.choice(GENERATING if random.random() < 0.95 else list(COUNTING))
    return path, request(path, random)


def request(path: str, random: Random) -> Json:
    text = f"{random.choice(['hi', 'é', '猫', 'a cat'])} {random.randrange(10**6)}"
    ids = [random.randrange(3, 300) for _ in range(random.randint(1, 8))]
    if path == "/tokenize":
        return {"prompt": text}
    if path == "/detokenize":
        return {"tokens": ids}
    if path in COUNTING:
        return {"messages": [{"role": "user", "content": text}]}
    # Schemas differ, so that a cache of grammars without a bound would show as growth.
    properties = {f"k{random.randrange(10**6)}": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    if path == COMPLETIONS:
        plain, variants = _completions(text, ids)
    else:
        plain, variants = {CHAT: _chat, RESPONSES: _responses, MESSAGES: _messages}[path](
            text, schema
        )
    shared = {
        LENGTH_FIELDS[path]: random.randint(1, 3),
        "stream": random.random() < 0.5,
        "temperature": random.choice([0, 0.7, 1]),
    }
    return shared | plain | (random.choice(variants) if random.random() < 0.4 else {})


def is_complete(path: str, body: Json, answer: bytes) -> bool:
    try:
        if path in COUNTING:
            return COUNTING[path] in json.loads(answer)
        return _is_complete(path, body, answer)
    except (ValueError, LookupError):
        return False


def _is_complete(path: str, body: Json, answer: bytes) -> bool:
    lines = [answer]
    if body["stream"]:
        lines = [line[6:] for line in answer.split(b"\n") if line.startswith(b"data: ")]
        if path in (CHAT, COMPLETIONS) and lines.pop() != b"[DONE]":
            return False
    events = list(map(json.loads, lines))
    last = events[-1]
    if any(event.get("error") for event in events):
        return False
    if path == RESPONSES:
        return last.get("response", last)["status"] in ("completed", "incomplete")
    if path == MESSAGES:
        return last["type"] == "message_stop" if body["stream"] else bool(last["stop_reason"])
    ended = [
        each["index"] for event in events for each in event["choices"] if each["finish_reason"]
    ]
    return sorted(ended) == list(range(body.get("n", 1)))


def _completions(text: str, ids: list[int]) -> tuple[Json, list[Json]]:
    return {"prompt": text}, [
        {"prompt": ids},
        {"prompt": [ids], "echo": True, "logprobs": 1},
        {"n": 2, "seed": ids[0], "top_k": 5, "top_p": 0.9, "min_p": 0.01},
        {"stop": ["a", "e"], "min_tokens": 1, "repetition_penalty": 1.1},
        {"logit_bias": {str(ids[0]): 5}, "presence_penalty": 0.5, "frequency_penalty": 0.5},
        {"structured_outputs": {"choice": ["yes", "no", text]}},
        {"structured_outputs": {"regex": "[a-z]{2,9}"}},
    ]


def _chat(text: str, schema: Json) -> tuple[Json, list[Json]]:
    user = {"role": "user", "content": text}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    strict = {"name": "g", "parameters": schema, "strict": True}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    called = {"role": "assistant", "content": None, "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "c", "content": "1"}
    return {"messages": [user]}, [
        {"messages": [{"role": "system", "content": _SYSTEM}, user]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": text}]}]},
        {"messages": [user, called, result]},
        {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "s", "schema": schema},
            }
        },
        {"tools": [*tools, {"type": "function", "function": strict}]},
        {"thinking_token_budget": 1, "chat_template_kwargs": {"enable_thinking": True}},
        {"logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}},
        {"n": 2, "stop": "e", "reasoning_effort": "low", "chat_template_kwargs": {"a": 1}},
    ]


def _responses(text: str, schema: Json) -> tuple[Json, list[Json]]:
    user = {"role": "user", "content": [{"type": "input_text", "text": text}]}
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "1"}
    thought = {
        "type": "reasoning",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": "hm"}],
    }
    return {"input": text}, [
        {"instructions": _SYSTEM, "store": False, "reasoning": {"effort": "low"}},
        {"input": [user, thought, call, result]},
        {
            "tools": [{"type": "function", "name": "f", "parameters": schema}],
            "tool_choice": "required",
        },
        {"text": {"format": {"type": "json_schema", "name": "s", "schema": schema}}},
    ]


def _messages(text: str, schema: Json) -> tuple[Json, list[Json]]:
    user = {"role": "user", "content": text}
    thought = {"type": "thinking", "thinking": "hm", "signature": ""}
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "1"}
    kept = {"type": "thinking_turns", "value": 1}
    turns = [
        {"role": "assistant", "content": [thought, call]},
        {"role": "user", "content": [result]},
    ]
    return {"messages": [user]}, [
        {"system": [{"type": "text", "text": _SYSTEM}], "thinking": {"type": "adaptive"}},
        {"messages": [user, *turns]},
        {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}},
        {"tools": [{"name": "f", "input_schema": schema, "strict": True, "input_examples": [{}]}]},
        {
            "messages": [user, *turns],
            "thinking": {"type": "enabled", "budget_tokens": 1, "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": kept}]},
        },
        {"stop_sequences": ["e"], "top_k": 5},
    ]
