"""The grammar of tool calls, in a format's own syntax."""

from collections.abc import Mapping
from typing import Any

from pyruntime.frontend.grammars import limits
from pyruntime.frontend.grammars.lark import Lark, json_value, one_of
from pyruntime.frontend.grammars.notations import ArgumentsWriter, inside
from pyruntime.frontend.parsing.formats import CallSyntax


def write_calls(
    lark: Lark, syntax: CallSyntax, tools: Mapping[str, Any], several: bool, with_start: bool = True
) -> str:
    """One call of any of `tools`, and more if `several` and the format has room for them.

    A tool whose schema is None takes any arguments.
    """
    limits.check_limit(len(tools), limits.MAX_TOOLS, "tools", "tools")
    schemas = limits.read_schema({"anyOf": list(tools.values())}, "tools")["anyOf"]
    options = [_call(lark, syntax, *tool) for tool in zip(tools, schemas, strict=True)]
    call = lark.rule(f"{one_of(options)} {lark.literal(syntax.after_arguments)}")

    start = lark.literal(syntax.starts[0])
    if syntax.unmarked_start is not None:
        start = one_of([start, lark.literal(syntax.unmarked_start) or '""'])
    start = start if with_start else ""
    more = f"({lark.literal(syntax.again)} {call})*" if several and syntax.again else ""
    return lark.rule(f"{start} {call} {more} {lark.literal(syntax.closing)}")


def _call(lark: Lark, syntax: CallSyntax, name: str, given: dict[str, Any] | None) -> str:
    where, schema = f"tools: {name}", given or {"type": "object"}
    limits.check_compiles(f"start: {json_value(schema)}", where)
    if key := syntax.arguments_key:
        members = {"name": {"const": name}, key: {"$ref": "#"}}
        call = {
            "type": "object",
            "properties": members,
            "required": list(members),
            "additionalProperties": False,
        }
        return lark.rule(json_value(inside(schema, call)))
    if syntax.notation == "json":
        arguments = json_value(schema)
    else:
        writer = ArgumentsWriter(lark, syntax, schema)
        arguments = writer.arguments(where) if given else writer.any_arguments()
    return lark.rule(f"{lark.literal(name + syntax.after_name)} {lark.rule(arguments)}")
