"""Spells a tool's schema in a notation other than JSON: XML, Python's or Gemma's.

The parser reads JSON inside all three. So a value whose keywords have no spelling here is written
as JSON, where llguidance enforces them.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from pyruntime.errors import InvalidArgument
from pyruntime.frontend.grammars.lark import Lark, json_value, one_of, quoted, terminal
from pyruntime.frontend.grammars.limits import MAX_GRAMMAR_SIZE, check_limit
from pyruntime.frontend.parsing.arguments import XML_KEY
from pyruntime.frontend.parsing.formats import GEMMA_QUOTE, CallSyntax
from pyruntime.frontend.tools import JSON_TYPES, resolve, schema_types

# The keywords that can be spelled, by the type that they limit.
_SPELLED = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_UNSPELLED = {
    "prefixItems",
    "additionalItems",
    "patternProperties",
    "minProperties",
    "maxProperties",
}
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
_LIMITING = _NUMERIC.union(_UNSPELLED, _COMBINING, *_SPELLED.values())
_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"\d\d(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_STRING_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*",
    "uri": r"[a-z][a-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+",
}
_ANCHOR = re.compile(r"\\.|\[(?:\\.|[^]])*\]|([$^])")  # escapes and classes hide theirs
_BARE_KEY = re.compile(r"[\w$@.-]+( [\w$@.-]+)*")

_JSON_STRING = r'"([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_JSON_NUMBER = r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?"


class _Unspelled(Exception):
    """Names a keyword that the notation has no spelling for."""


def inside(root: Mapping[str, Any], schema: Any) -> dict[str, Any]:
    """`schema` as a document of its own, in which references into `root` still resolve."""
    document = {"allOf": [schema]}
    if '"$ref"' not in json.dumps(schema):
        return document
    whole = {"$defs": {"root": {key: root[key] for key in root if key != "$id"}}, **document}
    return json.loads(json.dumps(whole).replace('"$ref": "#', '"$ref": "#/$defs/root'))


class ArgumentsWriter:
    """Writes the rules for one tool's arguments, whose schema llguidance has accepted."""

    def __init__(self, lark: Lark, syntax: CallSyntax, root: Mapping[str, Any]) -> None:
        self._lark = lark
        self._notation, self._tags = syntax.notation, syntax.tags
        self._root = root
        self._references: dict[str, str] = {}
        self._comma = {"python": ", ", "gemma": ","}.get(syntax.notation, "")
        # In XML each value's rule includes the closing tag, which is what ends a string.
        self._end = syntax.tags.padding + syntax.tags.value_end if syntax.tags else ""

    def arguments(self, name: str) -> str:
        schema = self._root
        if _LIMITING & set(schema) == {"$ref"}:  # as pydantic writes a recursive model
            schema = resolve(schema["$ref"], schema) or schema
        try:
            _refuse((_COMBINING | _UNSPELLED) & set(schema))
            return self._object(schema, top=True)
        except RecursionError:
            raise InvalidArgument(f"{name}: its chain of $ref is too long") from None
        except _Unspelled as error:
            if self._notation == "gemma":
                return self._json(self._root)
            raise InvalidArgument(
                f"{name}: {error} cannot be enforced in this model's {self._notation} tool calls"
            ) from None

    def any_arguments(self) -> str:
        """Any keys in any order, with any values."""
        lark, comma = self._lark, quoted(self._comma)
        if tags := self._tags:
            before, after = tags.key_start, tags.key_end + tags.value_start
            if lark.starts_with_token(before):
                key = f"{lark.literal(before)} {terminal(XML_KEY.pattern)} {lark.literal(after)}"
            else:
                key = terminal(before + XML_KEY.pattern + after)
            return f"({key} {self._string({})})* {lark.literal(tags.end)}"

        def listed(opening: str, item: str, closing: str) -> str:
            return f"{quoted(opening)} ({item} ({comma} {item})*)? {quoted(closing)}"

        # Terminals of our own: one of %json's would hide the others from the lexer.
        value, bare = lark.new_name(), terminal(_BARE_KEY.pattern)
        if self._notation == "gemma":
            string, member = self._string({}), f'{bare} ":" {value}'
        else:
            string = terminal(_JSON_STRING)
            member = f'{string} ": " {value}'
        scalars = [string, terminal(_JSON_NUMBER), *map(self._constant, (True, False, None))]
        lark.rule(one_of([*scalars, listed("[", value, "]"), listed("{", member, "}")]), value)
        if self._notation == "gemma":
            return listed("{", member, "}")
        return listed("(", f'{bare} "=" {value}', ")")

    def _value(self, schema: Any) -> str:
        schema = {True: {}, False: {"enum": []}}[schema] if isinstance(schema, bool) else schema
        try:
            return self._lark.rule(self._spelled(schema))
        except _Unspelled:
            # In XML, the quotes of a JSON string would be read as part of it.
            if self._notation == "xml" and "string" in schema_types(schema, self._root):
                raise
            return self._json(schema)

    def _spelled(self, schema: dict[str, Any]) -> str:
        keywords = _LIMITING & set(schema)
        if keywords in ({"enum"}, {"const"}):
            values = schema.get("enum", [schema.get("const")])
            if values := [value for value in values if _has_type(value, schema)]:
                return one_of(map(self._constant, values))
        if keywords in ({"anyOf"}, {"oneOf"}) and "type" not in schema:
            return one_of(map(self._value, schema[keywords.pop()] or [False]))
        if keywords == {"allOf"} and len(schema["allOf"]) == 1 and "type" not in schema:
            return self._value(schema["allOf"][0])
        if keywords == {"$ref"} and "type" not in schema:
            return self._reference(schema["$ref"])
        _refuse(keywords & _COMBINING)
        return one_of(self._typed({**schema, "type": each}) for each in _types(schema))

    def _typed(self, schema: dict[str, Any]) -> str:
        kind = schema["type"]
        if kind in ("boolean", "null"):
            return one_of(map(self._constant, [True, False] if kind == "boolean" else [None]))
        if kind == "string" and self._notation != "python":
            return self._string(schema)
        if self._notation != "xml" and not _UNSPELLED & set(schema):
            if kind == "array" and isinstance(schema.get("items"), dict):
                return self._array(schema)
            if kind == "object" and schema.get("properties"):
                return self._object(schema, top=False)
        return self._json(schema)

    def _json(self, schema: Any) -> str:
        value = self._lark.rule(json_value(inside(self._root, schema)))
        # Each value with a $ref carries a copy of the whole schema.
        check_limit(self._lark.size, MAX_GRAMMAR_SIZE, "characters of grammar", "tools")
        return f"{value} {self._lark.literal(self._end)}"

    def _reference(self, reference: str) -> str:
        if (target := resolve(reference, self._root)) is None:
            raise _Unspelled("$ref")
        if reference not in self._references:
            name = self._references[reference] = self._lark.new_name()
            self._lark.rule(self._value(target), name)
        return self._references[reference]

    def _constant(self, value: Any) -> str:
        as_json = json.dumps(value, ensure_ascii=False)
        if isinstance(value, str) and self._notation == "gemma":
            quote = self._lark.literal(GEMMA_QUOTE)
            return f"{quote} {quoted(value) if value else ''} {quote}"
        spellings = [value if isinstance(value, str) and self._notation == "xml" else as_json]
        if isinstance(value, bool | None) and self._notation != "gemma":
            # Qwen's templates have written both.
            spellings = [repr(value)] + spellings * (self._notation == "xml")
        return one_of(self._lark.fixed_text(spelling, self._end) for spelling in spellings)

    def _string(self, schema: Mapping[str, Any]) -> str:
        patterns = []
        if "minLength" in schema or "maxLength" in schema:
            low, high = schema.get("minLength", 0), schema.get("maxLength", "")
            patterns.append(f"(?s:.{{{low},{high}}})")
        if "pattern" in schema:
            patterns.append(_whole_match(schema["pattern"]))
        if "format" in schema:
            if schema["format"] not in _STRING_FORMATS:
                raise _Unspelled(f"the format {schema['format']}")
            patterns.append(_STRING_FORMATS[schema["format"]])
        lark, tags = self._lark, self._tags
        if not tags:
            if patterns:
                return f"{lark.literal(GEMMA_QUOTE)} {lark.matching_text(GEMMA_QUOTE, patterns)}"
            return f"{lark.literal(GEMMA_QUOTE)} {lark.free_text(GEMMA_QUOTE, [GEMMA_QUOTE])}"
        if patterns:
            return lark.matching_text(self._end, patterns)
        # The padding before the tag is not demanded: watching for it would slow every line.
        return lark.free_text(tags.value_end, [tags.key_start, tags.value_end.rstrip(), tags.end])

    def _array(self, schema: Mapping[str, Any]) -> str:
        low, high = schema.get("minItems", 0), schema.get("maxItems")
        if high == 0:
            return '"[" "]"'
        item, comma = self._value(schema["items"]), quoted(self._comma)
        more = f"{{{max(low - 1, 0)},{'' if high is None else high - 1}}}"
        items = item if high == 1 else f"{item} ({comma} {item}){more}"
        return f'"[" ({items}){"" if low else "?"} "]"'

    def _object(self, schema: Mapping[str, Any], top: bool) -> str:
        """The declared properties in order, each optional unless it is required."""
        required = schema.get("required", [])
        properties = dict(schema.get("properties", {}))
        for key in required:
            properties.setdefault(key, schema.get("additionalProperties", True))
        keys = [key for key in properties if properties[key] is not False]
        if self._notation == "gemma":
            keys.sort(key=str.lower)  # as its template does
        comma = self._lark.literal(self._comma)
        # From each key on: its members with none before them, and with some.
        first = later = '""'
        for key in reversed(keys):
            member = self._lark.rule(f"{self._key(key, top)} {self._value(properties[key])}")
            optional = key not in required
            first = self._lark.rule(f"{member} {later}" + f" | {first}" * optional)
            later = self._lark.rule(f"({comma} {member}){'?' * optional} {later}")
        if self._tags:
            return f"{first} {self._lark.literal(self._tags.end)}"
        return f'"(" {first} ")"' if top and self._notation == "python" else f'"{{" {first} "}}"'

    def _key(self, key: str, top: bool) -> str:
        if tags := self._tags:
            if not XML_KEY.fullmatch(key):
                raise _Unspelled(f"the property {key!r}")
            after = tags.key_end + tags.value_start + tags.padding
            return self._lark.literal(tags.key_start + key + after)
        bare = _BARE_KEY.fullmatch(key) and (top or self._notation == "gemma")
        after = ":" if self._notation == "gemma" else "=" if top else ": "
        return quoted((key if bare else quoted(key)) + after)


def _refuse(keywords: set[str]) -> None:
    if keywords:
        raise _Unspelled(", ".join(sorted(keywords)))


def _types(schema: Mapping[str, Any]) -> list[str]:
    types = schema.get("type", _ALL_TYPES)
    return [types] if isinstance(types, str) else types


def _has_type(value: Any, schema: Mapping[str, Any]) -> bool:
    types = _types(schema)
    return JSON_TYPES[type(value)] in types or (type(value) is int and "integer" in types)


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, unless it has anchors."""
    anchors = {match[1] for match in _ANCHOR.finditer(pattern)}
    bare = _ANCHOR.sub(lambda match: "" if match[1] else match[0], pattern)
    before, after = ("" if anchor in anchors else "(?s:.*)" for anchor in "^$")
    return f"{before}(?:{bare}){after}"
