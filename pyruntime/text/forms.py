"""Gives a template each field in the form that it wants.

No template declares that, so short sample conversations find it out: once, and only when needed.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

from pyruntime.errors import InvalidArgument
from pyruntime.text.messages import TOOL_ROLES, Message, functions_called

_TEXT, _FUNCTION, _KEY, _VALUE = "SampleText", "sample_function", "sample_key", "SampleValue"
_CALL_ID = "sample123"  # Mistral's templates insist on nine characters
_ARGUMENTS = {_KEY: _VALUE}
_ARGUMENTS_TEXT = json.dumps(_ARGUMENTS)
SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "sample_tool",
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "A word."}},
            "required": ["x"],
        },
    },
}
# The ways in which a message with tool calls says nothing.
_SILENCES: tuple[Message, ...] = ({}, {"content": ""}, {"content": None})


class Forms:
    def __init__(self, render_sample: Callable[[list[Message]], str]) -> None:
        self._render_sample = render_sample
        self._wants_parts = functools.cache(self._try_parts)

    def apply(self, messages: list[Message]) -> list[Message]:
        """A copy of normalised `messages` for this template."""
        return [self._with_content(self._with_calls(_with_reasoning(each))) for each in messages]

    def user_turn(self) -> Message:
        return self._with_content({"role": "user", "content": "Hello."})

    def _with_content(self, message: Message) -> Message:
        content = message.get("content")
        if isinstance(content, str) and self._wants_parts(_sample_role(message["role"])):
            return message | {"content": _as_parts(content)}
        return message

    def _with_calls(self, message: Message) -> Message:
        if not isinstance(calls := message.get("tool_calls"), list):
            return message
        message = message | {"tool_calls": [_copied(call) for call in calls]}
        for function in functions_called(message):
            function["arguments"] = self._arguments(function["arguments"])
        silence = {key: value for key, value in message.items() if key == "content"}
        if silence in _SILENCES and silence not in self._silences:
            message.pop("content", None)
            message |= self._silences[0]
        texts = [message.get("thinking"), message.get("content")]
        if all(text and isinstance(text, str) for text in texts) and self._takes_one_text:
            message["content"] = f"{message.pop('thinking')}\n\n{message['content']}"
        return message

    def _arguments(self, arguments: dict[str, Any] | str) -> Any:
        if isinstance(arguments, dict):
            return json.dumps(arguments, ensure_ascii=False) if self._wants_text else arguments
        return arguments if self._takes_text else {"arguments": arguments}

    def _try_parts(self, role: str) -> bool:
        """Whether the template shows this role's text only if it comes as a list of parts."""
        if _TEXT in self._sample_with(role, _TEXT):
            return False
        prompt = self._sample_with(role, _as_parts(_TEXT))
        return _TEXT in prompt and f"'{_TEXT}'" not in prompt

    @functools.cached_property
    def _wants_text(self) -> bool:
        """Whether arguments must be JSON text, because a dict fails or is printed as Python's."""
        if any(
            _VALUE in prompt and repr(_ARGUMENTS) not in prompt
            for prompt in self._call_samples(_ARGUMENTS)
        ):
            return False
        return any(
            _ARGUMENTS_TEXT in prompt and repr(_ARGUMENTS_TEXT) not in prompt
            for prompt in self._call_samples(_ARGUMENTS_TEXT)
        )

    @functools.cached_property
    def _takes_text(self) -> bool:
        return any(_VALUE in prompt for prompt in self._call_samples(_ARGUMENTS_TEXT))

    @functools.cached_property
    def _takes_one_text(self) -> bool:
        """Whether a call may follow reasoning or text, but not both, though models write both."""
        call = self._with_content(_call(self._arguments(_ARGUMENTS)) | {"content": _TEXT})
        one, both = (
            self._sample(self.user_turn(), call | more, _result("Done."))
            for more in ({}, {"thinking": _TEXT})
        )
        return bool(one) and not both

    @functools.cached_property
    def _silences(self) -> list[Message]:
        """Those that the template bears best: it shows the call, and prints no null."""
        prompts = self._call_samples(self._arguments(_ARGUMENTS))
        grades = [
            (bool(prompt), _FUNCTION in prompt, -prompt.count("None") - prompt.count("null"))
            for prompt in prompts
        ]
        return [form for form, grade in zip(_SILENCES, grades, strict=True) if grade == max(grades)]

    def _call_samples(self, arguments: Any) -> list[str]:
        """A prompt for each way of saying nothing."""
        user = self.user_turn()
        calls = [self._with_content(_call(arguments) | silence) for silence in _SILENCES]
        return [
            self._sample(user, call, _result("Done.")) or self._sample(user, call) for call in calls
        ]

    def _sample_with(self, role: str, content: Any) -> str:
        message = {"role": role, "content": content}
        if role == "user":
            return self._sample(message)
        user = self.user_turn()
        if role == "system":
            return self._sample(message, user)
        if role == "assistant":
            return self._sample(user, message, user)
        return self._sample(user, *self.apply([_call(_ARGUMENTS)]), _result(content))

    def _sample(self, *messages: Message) -> str:
        """The prompt; empty if the template refuses."""
        try:
            return self._render_sample(list(messages))
        except InvalidArgument:
            return ""


def whole_tool(tool: Any) -> Any:
    """With the wrapper and the description that a caller may leave out."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        return tool
    described = function | {"description": function.get("description") or ""}
    return (tool if "function" in tool else {"type": "function"}) | {"function": described}


def _with_reasoning(message: Message) -> Message:
    """Under both names that templates read, as transformers passes it."""
    for field in ("reasoning_content", "thinking", "reasoning"):
        if field in message:
            return {"thinking": message[field]} | message | {"reasoning_content": message[field]}
    return message


def _sample_role(role: str) -> str:
    if role in TOOL_ROLES:
        return "tool"
    return {"system": "system", "developer": "system", "assistant": "assistant"}.get(role, "user")


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _call(arguments: Any) -> Message:
    function = {"name": _FUNCTION, "arguments": arguments}
    return {
        "role": "assistant",
        "tool_calls": [{"id": _CALL_ID, "type": "function", "function": function}],
    }


def _result(content: Any) -> Message:
    return {"role": "tool", "tool_call_id": _CALL_ID, "name": "sample", "content": content}


def _copied(call: Any) -> Any:
    """Deep enough for its arguments to be replaced."""
    if not isinstance(call, dict):
        return call
    function = call.get("function")
    return call | {"function": dict(function)} if isinstance(function, dict) else dict(call)
