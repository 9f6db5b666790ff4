"""The one request that every protocol is read into, and the reading of JSON bodies."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from pyruntime.frontend.prompts import Prompt
from pyruntime.server.config import MAX_BRACKETS, MAX_NESTING
from pyruntime.server.errors import ApiError, refusal

T = TypeVar("T")
Json = dict[str, Any]
# For each field that we cannot honour, the values that ask for nothing. A dot leads into an object.
Unsupported = dict[str, tuple[Any, ...]]
Positive = Annotated[int, msgspec.Meta(ge=1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

ANY_OBJECT = {"type": "object"}
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_PLACE = re.compile(r"(.*) - at `(?:key` in `)?\$\.?(.*)`", re.DOTALL)


@dataclass(kw_only=True)
class Request:
    model: str | None
    prompts: list[Prompt]
    options: Json  # under the library's names. None leaves one unset
    names: Mapping[str, str] = field(default_factory=dict)  # the protocol's, for errors
    stream: bool = False
    max_tokens: int | None = None  # None runs to the end of the context
    clamps_max_tokens: bool = False  # rather than refuse what the context has no room for
    top_log_probs: int | None = None  # None for no log probs at all
    single_call: bool = False  # the answer ends after its first tool call


def read_json(body: bytes) -> Json:
    """The body's object, less its null fields."""
    too_deep = ApiError(400, f"the body is nested more deeply than the limit of {MAX_NESTING}")
    # Parsing holds the GIL, and lists and objects are what makes it slow.
    if (brackets := body.count(b"[") + body.count(b"{")) > MAX_BRACKETS:
        raise ApiError(
            413, f"the body has more opening brackets than the limit of {MAX_BRACKETS:,}"
        )
    try:
        fields = msgspec.json.decode(body)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    if brackets > MAX_NESTING and _is_too_deep(fields):
        raise too_deep
    return without_nulls(fields)


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def typed(value: Any, kind: type[T], name: str = "") -> T:
    """`value` as a `kind`, whose unknown fields are ignored. `name` is its place in the body."""
    try:
        return msgspec.convert(without_nulls(value) if isinstance(value, dict) else value, kind)
    except msgspec.ValidationError as error:
        match = _PLACE.fullmatch(str(error))
        problem, inner = match.groups() if match else (str(error), "")
        place = f"{name}.{inner}".replace(".[", "[").strip(".")
        raise refusal(place, problem) if place else ApiError(400, problem) from None


def read_body(fields: Json, kind: type[T], unsupported: Unsupported) -> T:
    for name, harmless in unsupported.items():
        value: Any = fields
        for key in name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None and value not in harmless:
            raise refusal(name, "this server does not support it")
    return typed(fields, kind)


def function_tool(name: Any, description: Any, parameters: Any, strict: bool | None) -> Json:
    """A tool in the form that chat templates expect."""
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": without_nulls(function | {"strict": strict or None})}


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def schema_of(form: Json, name: str) -> Any:
    """The schema that an output format asks for. None is free text."""
    match form.get("type"):
        case "text":
            return None
        case "json_object":
            return ANY_OBJECT
        case "json_schema" if form.get("schema") is not None:
            return form["schema"]
    raise refusal(name, "expected the type text, json_object, or json_schema with a schema")


def joined_text(content: Any, name: str) -> str:
    """The text of a string, or of a list of parts, each of which is a paragraph."""
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(typed(content, list[Json], name)):
        if (kind := part.get("type")) not in _TEXT_PARTS:
            raise refusal(f"{name}[{index}]", f"expected text, got a part of type {kind!r:.40}")
        key = "refusal" if kind == "refusal" else "text"
        texts.append(typed(part.get(key), str, f"{name}[{index}].{key}"))
    return "\n\n".join(texts)


def assistant_turn(messages: list[Json]) -> Json:
    """The assistant's message at the end of a conversation, which is begun if there is none."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def thinking_options(effort: str | None, template_args: Json, budget: int | None = None) -> Json:
    """Each template reads one of the variables for an effort, or none. The request's own win."""
    variables: Json = {} if effort is None else {"enable_thinking": effort != "none"}
    if effort not in (None, "none"):
        variables["reasoning_effort"] = effort
    variables |= template_args
    is_on = variables.get("enable_thinking") or variables.get("thinking")
    if effort == "none" and budget is None and not is_on:
        budget = 0  # for the models that think whatever their template is told
    return {"template_args": variables, "max_thinking_tokens": budget}


def _is_too_deep(fields: Json) -> bool:
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        level = [
            inner
            for node in level
            for inner in (node.values() if isinstance(node, dict) else node)
            if isinstance(inner, dict | list)
        ]
    return bool(level)
