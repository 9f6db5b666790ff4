"""Grammars that leave the answer free: a thinking budget, and strict tools under "auto"."""

import json

import pytest

from pyruntime import LLM, InvalidArgument
from pyruntime.frontend.parsing import FORMATS
from tests.frontend.parsing.feeding import run, summary, tool
from tests.frontend.parsing.test_parser import SAVE
from tests.frontend.schemas import DIGIT, record
from tests.frontend.test_grammars import WITH_CALLS, YES_OR_NO, build, function
from tests.server.scripted import save_scripted

TEXT = record(text={"type": "string"})
LOOSE = tool("note", x={"uniqueItems": True})  # its schema could not be enforced


def strict(name, parameters):
    return {"name": name, "parameters": parameters, "strict": True}


def said(name, text):
    return FORMATS[name].answer_start + text


@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_strict_tool_leaves_text_free_and_holds_its_calls(name, marks, vocabularies):
    vocabulary, call = vocabularies(marks), SAVE[name]
    grammar = build(vocabulary, name, tools=[strict("save", TEXT), LOOSE])
    wrong = call.replace("text", "other")
    for text in (
        said(name, ""),
        said(name, "A <b> {c} [d]\n"),
        call,
        wrong.replace("save", "note"),
    ):
        assert vocabulary.accepts(grammar, text), text
    for text in (wrong, f" \n{wrong}", f"<think></think>{wrong}", call.replace("save", "load")):
        assert not vocabulary.accepts(grammar, text), text


@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize("name", WITH_CALLS)
def test_text_may_come_before_a_strict_call(name, marks, vocabularies):
    vocabulary, syntax = vocabularies(marks), FORMATS[name].calls
    tools, before = [strict("save", TEXT)], "I will.\n"
    if name == "gpt-oss":
        before = "<|channel|>commentary<|message|>I will.<|end|><|start|>assistant"
    grammar = build(vocabulary, name, tools=tools)
    unmarked = syntax.starts[0] if syntax.unmarked_start is None else syntax.unmarked_start
    for start in syntax.starts:
        text = before + start + SAVE[name].removeprefix(unmarked)
        assert vocabulary.accepts(grammar, text)
        assert not vocabulary.accepts(grammar, text.replace("text", "other"))
        content, _, calls = summary(run(name, [text], tools)[0])
        assert (content, calls) == ("I will.", [("save", {"text": "one two three"})])


@pytest.mark.parametrize("name", WITH_CALLS)
def test_every_call_of_a_strict_tool_fits(name, vocabulary, validate):
    schema = record(n=DIGIT)
    tools, called = [strict("get", schema), LOOSE], []
    for text in vocabulary.walks(build(vocabulary, name, tools=tools), 60):
        called += summary(run(name, [text], tools)[0])[2]
    assert {each for each, _ in called} == {"get", "note"}
    for each, arguments in called:
        validate(arguments, schema if each == "get" else {"type": "object"})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama4", '[note(z=-1.5, a=[{"b": None, "c": "\\n"}, True])]'),
        ("gemma-4", '<|tool_call>call:note{z:-1.5,a:[{b:null,c:<|"|>\n<|"|>},true]}<tool_call|>'),
    ],
)
def test_a_tool_beside_a_strict_one_takes_any_arguments(name, text, vocabulary):
    tools = [strict("save", TEXT), LOOSE]
    assert vocabulary.accepts(build(vocabulary, name, tools=tools), text)
    arguments = {"z": -1.5, "a": [{"b": None, "c": "\n"}, True]}
    assert summary(run(name, [text], tools)[0])[2] == [("note", arguments)]


def test_a_call_cannot_begin_with_a_spelled_mark(vocabulary):
    grammar = build(vocabulary, "hermes", tools=[strict("save", TEXT)])
    spelled = vocabulary.encode("a <|begin|> <tool_call") + vocabulary.encode(">")
    assert vocabulary.compiler.matcher(grammar).validate_tokens(spelled) == len(spelled) - 1


def test_drafts_over_a_special_token_leave_no_trace(vocabulary):
    matcher = vocabulary.compiler.matcher(build(vocabulary, "hermes", tools=[strict("a", TEXT)]))
    drafts = vocabulary.encode("Hi<|begin|>x<tool_call>\n{")
    first, second = (vocabulary.masks(matcher, (), drafts) for _ in range(2))
    assert [len(row) for row in first] == [len(row) for row in second]
    assert len(first[0]) > 200 > len(first[-1])


@pytest.mark.parametrize("budget", [0, 1, 5])
@pytest.mark.parametrize("opened", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_thinking_is_closed_at_its_budget(name, opened, budget, vocabularies):
    vocabulary = vocabularies(special=True)
    opening, closing = FORMATS[name].thinking[0]
    grammar = build(vocabulary, name, opening * opened, max_thinking_tokens=budget)
    start, answer = opening * (not opened), said(name, "Free <b>.")
    assert len(vocabulary.encode("#" * 6)) == 6
    for count in range(budget + 2):
        text = start + "#" * count + closing + answer
        assert vocabulary.accepts(grammar, text) == (count <= budget), text
    assert vocabulary.accepts(grammar, answer) == (not opened)
    longest = len("\n</parameter>\n")  # of the tokens that are text
    for text in vocabulary.walks(grammar, 10):
        assert len(summary(run(name, [text], None, opening * opened)[0])[1]) <= budget * longest


@pytest.mark.parametrize("pieces", [["\n", "<think>"], ["<think", ">"], [" <think", ">"]])
def test_thinking_cannot_begin_behind_the_budgets_back(pieces, vocabulary):
    grammar = build(vocabulary, "hermes", max_thinking_tokens=3)
    tokens = [token for piece in pieces for token in vocabulary.encode(piece)]
    assert vocabulary.compiler.matcher(grammar).validate_tokens(tokens) == len(tokens) - 1


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_budget_leaves_calls_and_constraints_as_they_were(name, vocabulary):
    opening, closing = FORMATS[name].thinking[0]
    call, wrong = SAVE[name], SAVE[name].replace("text", "other")
    texts = (call, wrong, said(name, '"no"'), said(name, "Hi"))
    for options, expected in [
        ({"tools": [function("save", TEXT)]}, [1, 1, 1, 1]),
        ({"tools": [LOOSE, strict("save", TEXT)]}, [1, 0, 1, 1]),
        ({"tools": [tool("a"), function("save", TEXT)], "tool_choice": "required"}, [1, 0, 0, 0]),
        ({"json_schema": json.dumps(YES_OR_NO)}, [0, 0, 1, 0]),
    ]:
        grammar = build(vocabulary, name, opening, max_thinking_tokens=2, **options)
        assert [vocabulary.accepts(grammar, f"##{closing}{text}") for text in texts] == expected


def test_what_cannot_bind_takes_no_grammar(vocabularies):
    thinker, other = vocabularies(True), vocabularies(False)
    assert build(other, "hermes", max_thinking_tokens=5) is None
    assert build(thinker, "hermes", "<think>\n\n</think>\n\n", max_thinking_tokens=5) is None
    assert build(thinker, "hermes", tools=[strict("a", TEXT) | {"strict": False}]) is None
    assert build(thinker, "hermes", tools=[strict("a", TEXT)], tool_choice="none") is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_thinking_tokens": 5}, "max_thinking_tokens: .* no token for </think>"),
        ({"tools": [strict("f", record(x={"uniqueItems": True}))]}, "tools: f: .*uniqueItems"),
        ({"tools": [strict("f", TEXT) | {"strict": "yes"}]}, r"tools\[0\]: .* bool as strict"),
    ],
)
def test_what_cannot_be_enforced_is_refused(options, message, vocabularies):
    with pytest.raises(InvalidArgument, match=f"^{message}"):
        build(vocabularies(False), "hermes", "<think>", **options)


def test_the_budget_as_an_option_of_the_library(tmp_path):
    save_scripted(tmp_path)
    messages = [{"role": "user", "content": "@think"}]
    with LLM(tmp_path, "cpu") as llm:
        assert llm.chat(messages).text == "<think>Let me see.</think>Seen it."
        assert llm.chat(messages, max_thinking_tokens=1).text == "<think>Let me</think>Seen it."
        assert llm.generate("<think>", max_thinking_tokens=1)[0].text == "Let me</think>Seen it."
        for options, cause in [
            ({"prompt_lookup": 2}, "prompt_lookup: cannot be combined"),
            ({"beam_width": 2}, "max_thinking_tokens: expected beam_width 1"),
            ({"ignore_eos": True}, "ignore_eos: max_thinking_tokens needs"),
        ]:
            with pytest.raises(InvalidArgument, match=cause):
                llm.chat(messages, max_thinking_tokens=1, **options)
