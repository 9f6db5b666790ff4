import itertools
import json
import re

import pytest

from pyruntime.errors import InvalidArgument
from pyruntime.frontend.parsing import FORMATS, Delta, MessageParser, choose_format
from tests.frontend.parsing.feeding import parse, run, streamed, summary, tool

TOOLS = [tool("save", text={"type": "string"}), tool("note"), tool("now"), tool("add")]
GLM = ["glm-4.5", "glm-4.7"]
ARGUMENTS = '{"text": "one two three"}'
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
SAVE = {
    "hermes": f'<tool_call>\n{{"name": "save", "arguments": {ARGUMENTS}}}\n</tool_call>',
    "qwen-xml": "<tool_call>\n<function=save>\n<parameter=text>\none two three\n</parameter>\n"
    "</function>\n</tool_call>",
    "glm-4.5": "<tool_call>save\n<arg_key>text</arg_key>\n<arg_value>one two three</arg_value>\n"
    "</tool_call>",
    "glm-4.7": "<tool_call>save<arg_key>text</arg_key><arg_value>one two three</arg_value>"
    "</tool_call>",
    "llama3": f'{{"name": "save", "parameters": {ARGUMENTS}}}',
    "llama4": '[save(text="one two three")]',
    "mistral-v3": f'[TOOL_CALLS] [{{"name": "save", "arguments": {ARGUMENTS}}}]',
    "granite-3": f'<|tool_call|>[{{"name": "save", "arguments": {ARGUMENTS}}}]',
    "mistral-v11": f"[TOOL_CALLS]save[ARGS]{ARGUMENTS}",
    "deepseek-v3": DEEPSEEK.format(f"function<｜tool▁sep｜>save\n```json\n{ARGUMENTS}\n```"),
    "deepseek-v3.1": DEEPSEEK.format(f"save<｜tool▁sep｜>{ARGUMENTS}"),
    "gpt-oss": f"<|channel|>commentary to=functions.save <|constrain|>json<|message|>{ARGUMENTS}",
    "gemma-4": '<|tool_call>call:save{text:<|"|>one two three<|"|>}<tool_call|>',
}


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml(**values):
    elements = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function=f>\n{elements}</function>\n</tool_call>"


def glm(gap, **values):
    tags = [f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>" for k, v in values.items()]
    return gap.join(["<tool_call>f", *tags, "</tool_call>"])


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"plain"}))
def test_a_cut_call_is_never_completed(name):
    text = SAVE[name]
    for length in range(len(text) + 1):
        message, deltas = run(name, [text[:length]], TOOLS)
        sent = "".join(arguments for _, arguments in streamed(deltas)[2])
        assert ARGUMENTS.startswith(sent)
        if "tool_calls" in message:
            assert length > text.index("three") + len("three")
            assert summary(message) == ("", "", [("save", json.loads(ARGUMENTS))])
        else:
            assert length < len(text)
            assert isinstance(message["content"], str)  # so the message can be sent back
            assert not (sent and message["content"])


@pytest.mark.parametrize("name", sorted(SAVE))
def test_the_name_and_the_arguments_stream_before_the_call_ends(name):
    parser = MessageParser(FORMATS[name], "", TOOLS)
    (delta,) = parser.feed(SAVE[name].partition(" three")[0])
    assert delta == Delta("tool_call", '{"text": "one two', 0, delta.id, "save")


@pytest.mark.parametrize("name", sorted(SAVE))
def test_nothing_is_a_call_without_tools(name):
    (content, _, calls), _ = parse(name, SAVE[name])
    assert calls == []
    assert content == (ARGUMENTS if name == "gpt-oss" else SAVE[name])


def test_the_chunks_do_not_change_the_parse():
    calls = hermes("note", '{"s":"é</tool_call>}"}') + "\n" + hermes("now", "{}")
    message, _ = parse("hermes", f"Hi\n{calls}\nBye <tool", TOOLS)
    assert message == ("Hi\nBye <tool", "", [("note", {"s": "é</tool_call>}"}), ("now", {})])


def test_calls_have_openais_shape():
    message, deltas = run("hermes", hermes("add", '{"a":1}') + hermes("add", '{"a":2}'), TOOLS)
    firsts = [delta for delta in deltas if delta.id or delta.name]
    assert [(delta.index, delta.name) for delta in firsts] == [(0, "add"), (1, "add")]
    assert len({delta.id for delta in firsts if re.fullmatch("[a-zA-Z0-9]{9}", delta.id)}) == 2
    assert message == {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": delta.id, "type": "function", "function": {"name": "add", "arguments": text}}
            for delta, text in zip(firsts, ['{"a": 1}', '{"a": 2}'], strict=True)
        ],
    }


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "\tpass\n", "\tpass\n"),
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "a\n</parameter>\nb", "a\n</parameter>\nb"),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "integer"}, "7, 8", "7, 8"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        ({"type": "object"}, "{'a': (True,)}", {"a": [True]}),
        ({"type": 5, "anyOf": 3, "$ref": []}, "7", "7"),
    ],
)
def test_the_schema_alone_types_an_xml_value(schema, text, value):
    message, _ = parse("qwen-xml", xml(x=text), [tool("f", x=schema)])
    assert message[2] == [("f", {"x": value})]
    for name, gap in itertools.product(GLM, ["", "\n"]):
        assert parse(name, glm(gap, x=text), [tool("f", x=schema)])[0][2] == [("f", {"x": value})]


@pytest.mark.parametrize("name", GLM)
@pytest.mark.parametrize("text", ["\na\n", "a</arg_value>b", "<arg_key>", "a</tool_call>\nb"])
def test_a_glm_value_keeps_its_newlines_and_the_tags_it_mentions(name, text):
    message, _ = parse(name, glm("", x=text, y=1), [tool("f", x={"type": "string"})])
    assert message == ("", "", [("f", {"x": text, "y": 1})])


@pytest.mark.parametrize("name", GLM)
@pytest.mark.parametrize(
    ("text", "content"), [("<tool_call> is a tag",) * 2, ("<tool_call>sa", "")]
)
def test_a_word_after_glms_mark_begins_no_call(name, text, content):
    assert parse(name, text, TOOLS) == ((content, "", []),) * 2


@pytest.mark.parametrize("start", ["<tool_call>", "<|tool_call|>", "<|tool_call|>\n"])
def test_granite_names_a_tool_after_its_arguments(start):
    text = start + '[{"arguments": {"a": 1}, "name": "add"}, {"arguments": {}, "name": "now"}]'
    message, _ = parse("granite-3", text, TOOLS, special=["<|tool_call|>"])
    assert message == ("", "", [("add", {"a": 1}), ("now", {})])


def test_python_literals_become_json():
    text = r"""[note(a='\x41\U0001F600\d', b=(1, None,), c='''it's
"so"''',)]"""
    arguments = {"a": "A😀\\d", "b": [1, None], "c": 'it\'s\n"so"'}
    assert parse("llama4", text, TOOLS)[0] == ("", "", [("note", arguments)])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", '{"name": "save", "age": 3}'),
        ("llama3", '{"name": "sa'),
        ("llama4", " [print(1)] and [1, 2]"),
        ("llama4", "[save] it"),
        ("hermes", "Write <tool_call> and then JSON."),
        ("hermes", hermes("note", '{"a": 1 2}')),
        ("hermes", hermes("note", '{"a" "b"}')),
        ("qwen-xml", "<tool_call> is a tag"),
        ("plain", "\n a <think> b </think>\n"),
    ],
)
def test_what_is_not_a_call_stays_content(name, text):
    assert parse(name, text, TOOLS)[0] == (text, "", [])


def test_a_call_after_a_malformed_one_is_read():
    broken = hermes("note", "{oops}")
    message, stream = parse("hermes", broken + hermes("now", "{}"), TOOLS)
    assert message == (broken, "", [("now", {})])
    assert stream[2] == [["note", "{"], ["now", "{}"]]


@pytest.mark.parametrize(
    ("name", "prompt_end", "text", "reasoning"),
    [
        ("plain", "assistant\n<think>\n", "Hm.\n</think>\n\nYes", "Hm."),
        ("plain", "assistant\n", "<think>\nHm.\n</think>\n\nYes", "Hm."),
        ("plain", "<think>\n\n</think>\n\n", "Yes", ""),
        ("plain", "What is <think>?\nassistant\n", "Yes", ""),
        ("glm-4.5", "<|assistant|>", "\n<think>Hm.</think>\nYes", "Hm."),
        ("glm-4.5", "<|assistant|>\n<think></think>", "\nYes", ""),
        ("glm-4.7", "<|assistant|><think>", "Hm.</think>Yes", "Hm."),
        ("glm-4.7", "<|assistant|></think>", "Yes", ""),
        ("gemma-4", "<|channel>thought\n", "Hm.<channel|>Yes", "Hm."),
        ("gpt-oss", "<|channel|>final<|message|>", "Yes", ""),
    ],
)
def test_the_prompt_sets_the_first_state(name, prompt_end, text, reasoning):
    assert parse(name, text, None, prompt_end)[0] == ("Yes", reasoning, [])


def test_special_tokens_do_not_leak():
    special = {"<|pad|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"}
    text = "[THINK]a<|pad|>b[/THINK]c<|pad|>[ARGS]d[TOOL_CALLS]![ARGS] <|pa"
    assert parse("mistral-v11", text, TOOLS, "", special)[0] == ("cd! <|pa", "ab", [])


@pytest.mark.parametrize("filler", [" ", "\n", "a", "[", "<", "1", "\\"])
@pytest.mark.parametrize("name", sorted(SAVE))
def test_no_text_is_held_to_be_read_again(name, filler):
    """Only a bounded tail stays in the scanner, which is what keeps the time linear."""
    for length in range(0, len(SAVE[name]) + 1, 5):
        parser = MessageParser(FORMATS[name], "", TOOLS)
        for chunk in [SAVE[name][:length], filler * 600, filler]:
            parser.feed(chunk)
        assert len(parser._scanner._text) < 300


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (None, "plain"),
        ("<|im_start|>{{ message.content }}", "plain"),
        ("<|start_header_id|>{{ message.role }}", "plain"),
        ("<|start_header_id|>{{ message.tool_calls }}", "llama3"),
        ("<|header_start|>{{ message.tool_calls }}", "llama4"),
        ("<|start_of_role|> <|tool_call|>", "granite-3"),
        ("<|start_of_role|> <tool_call>", "hermes"),
        *(
            (text, name)
            for name, text in SAVE.items()
            if not name.startswith(("llama", "granite-3"))
        ),
    ],
)
def test_the_template_chooses_the_format(source, name):
    assert choose_format(None, source).name == name


def test_a_name_overrides_the_template():
    assert choose_format("llama3", SAVE["hermes"]).name == "llama3"
    with pytest.raises(InvalidArgument, match="^message_format: .*hermes, llama3.*got 'qwen'"):
        choose_format("qwen", None)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "integer", "maximum": 3}]}, "78679", "78679"),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "maximum": 3}]}, "3", 3),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"enum": ["true", False, 1]}, "true", "true"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "array"], "items": {"type": "null"}}, "[1]", "[1]"),
        ({"type": ["string", "object"], "required": ["a"]}, "{}", "{}"),
        ({"type": "integer", "maximum": 3}, "4", 4),
        ({"type": "integer", "maximum": "bad"}, "4", 4),
    ],
)
def test_an_xml_value_is_a_string_if_only_that_fits(schema, text, value):
    assert parse("qwen-xml", xml(a=text), [tool("f", a=schema)])[0][2] == [("f", {"a": value})]


@pytest.mark.parametrize("name", sorted(FORMATS))
@pytest.mark.parametrize(
    "answer",
    ['"a <tool_call>{"', "<tool_call>{", "<file>", "<think>x", '{"name": "save"}', "\n<|end|>\n"],
)
def test_a_constrained_answer_is_the_content(name, answer):
    row, options = FORMATS[name], {"special": ["<file>"], "constrained": True, "added_tokens": ()}
    assert parse(name, row.answer_start + answer, TOOLS, **options)[0] == (answer, "", [])
    opening, closing = row.thinking[0]
    text = f"Hm.{closing}\n\n{row.answer_start}{answer}"
    assert parse(name, text, TOOLS, opening, **options)[0] == (answer, "Hm.", [])
