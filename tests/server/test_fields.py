"""A field that the server knows has an effect, or is refused, or cannot change an answer."""

import json

import pytest

from tests.server.running import CHAT, COMPLETIONS, MESSAGES, RESPONSES, said, serving, tool
from tests.server.test_protocols import HELLO, calls_of, chat, message, respond, streamed_or_not

ONE = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "maxProperties": 1}
COUNT = f"{MESSAGES}/count_tokens"


def thinking(budget):
    return {"type": "enabled", "budget_tokens": budget}


def parts_of(answer):
    return [block.get("thinking", block.get("text")) for block in answer["content"]]


def asking(path, text):
    field = {COMPLETIONS: "prompt", RESPONSES: "input"}.get(path)
    return {field: text} if field else {"messages": said(text)}


@streamed_or_not
@pytest.mark.parametrize(("budget", "thought"), [(1, "Let me"), (2, "Let me see.")])
def test_thinking_ends_at_its_budget(scripted, stream, budget, thought):
    first, second = message(
        scripted, stream, messages=said("@think"), thinking=thinking(budget)
    ).content
    assert (first.thinking, second.text) == (thought, "Seen it.")
    extension = {"thinking_token_budget": budget}
    answer = chat(scripted, stream, said("@think"), extra_body=extension).message
    assert (answer.reasoning, answer.content) == (thought, "Seen it.")


def test_a_budget_holds_on_a_server_that_drafts(scripted_folder):
    body = {"messages": said("<think>Let me see. @think"), "thinking": thinking(1)}
    with serving(scripted_folder, "--prompt-lookup", 4) as server:
        assert parts_of(server.ok(MESSAGES, body)) == ["Let me", "Seen it."]


def test_a_budget_that_the_length_limit_meets_first_leaves_the_answer_alone(scripted):
    body = {"messages": said("@add"), "max_tokens": 32000, "thinking": thinking(31999)}
    assert parts_of(scripted.ok(MESSAGES, body))[0] == "Two sums."


def test_thinking_is_turned_off_even_where_the_template_has_no_switch(scripted):
    # The script's template takes only false as off.
    body = {"messages": said("@think"), "chat_template_kwargs": {"enable_thinking": None}}
    answer = scripted.ok(MESSAGES, {**body, "thinking": {"type": "disabled"}})
    assert parts_of(answer) == ["Seen it."]
    answer = scripted.ok(CHAT, {**body, "reasoning_effort": "none"})["choices"][0]["message"]
    assert (answer.get("reasoning"), answer["content"]) == (None, "Seen it.")


@streamed_or_not
@pytest.mark.parametrize(("display", "shown"), [("omitted", ""), ("summarized", "Let me see.")])
def test_thinking_can_be_hidden(scripted, stream, display, shown):
    asked = {"type": "adaptive", "display": display}
    first, second = message(scripted, stream, messages=said("@think"), thinking=asked).content
    assert (first.thinking, second.text) == (shown, "Seen it.")


@streamed_or_not
@pytest.mark.parametrize(("strict", "arguments"), [(False, {"a": "one"}), (True, {"a": 1})])
def test_the_call_of_a_strict_tool_fits_its_schema(scripted, stream, strict, arguments):
    function, asked = {"name": "add", "parameters": ONE, "strict": strict}, said("@wrong")
    tools = [{"type": "function", "function": function}, tool("now")]
    choice = chat(scripted, stream, asked, tools=tools, temperature=0)
    assert (choice.message.content, calls_of(choice)) == ("Well.", [("add", arguments)])
    assert chat(scripted, stream, said("@hello"), tools=tools).message.content == HELLO

    tools = [{"type": "function", **function}]
    _, call = respond(scripted, stream, input=asked, tools=tools, temperature=0).output
    assert json.loads(call.arguments) == arguments

    tools, greedy = [{"name": "add", "input_schema": ONE, "strict": strict}], {"temperature": 0}
    _, call = message(scripted, stream, messages=asked, tools=tools, extra_body=greedy).content
    assert call.input == arguments


def test_responses_takes_the_sampling_fields_of_chat(scripted):
    answer = scripted.ok(RESPONSES, {"input": "@hello", "stop": " thé"})
    assert answer["output"][0]["content"][0]["text"] == "Hello"


def test_what_templates_have_no_field_for_reaches_the_prompt_as_text(scripted):
    def size(description=None, result="x", is_error=False, **more):
        block = {"type": "tool_result", "tool_use_id": "a", "content": result, "is_error": is_error}
        tools = [{"name": "f", "description": description, **more}]
        return scripted.ok(COUNT, {"messages": said([block]), "tools": tools})["input_tokens"]

    assert size(is_error=True) == size(result="Error: x") > size()
    assert size("F", input_examples=[{}]) == size("F\n\nExamples of input: [{}]") > size("F")

    def namespace_size(description):
        functions = [{"type": "function", "name": "f"}]
        space = {"type": "namespace", "name": "n", "description": description, "tools": functions}
        return scripted.ok(RESPONSES, {"input": "a", "tools": [space]})["usage"]["input_tokens"]

    assert namespace_size("About files") > namespace_size(None)


@pytest.mark.parametrize(
    ("keep", "kept"),
    [({"keep": "all"}, 3), ({"keep": {"type": "thinking_turns", "value": 2}}, 2), ({}, 1)],
)
def test_old_thinking_is_cleared_on_request(scripted, keep, kept):
    def size(thoughts, **fields):
        messages = said("a")
        for thought in thoughts:
            blocks = [{"type": "thinking", "thinking": thought}]
            messages += [{"role": "assistant", "content": blocks}, *said("a")]
        return scripted.ok(COUNT, {"messages": messages, **fields})["input_tokens"]

    thoughts = ["#", "##", "####"]
    edits = {"edits": [{"type": "clear_thinking_20251015", **keep}]}
    assert size(thoughts, context_management=edits) == size([""] * (3 - kept) + thoughts[-kept:])


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_fields_that_ask_for_nothing_are_accepted(scripted, path):
    about_the_caller = {"user": "u", "metadata": {"a": "b"}, "service_tier": "auto"}
    neutral = {"length_penalty": 1.0, "priority": 0, "verbosity": "medium", "store": False}
    assert "Bye!" in str(scripted.ok(path, asking(path, "@hello") | about_the_caller | neutral))


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (CHAT, "verbosity", "low"),
        (CHAT, "prediction", {"type": "content", "content": "a"}),
        (CHAT, "cache_salt", "a"),
        (CHAT, "include_reasoning", False),
        (CHAT, "thinking_token_budget", -1),
        (COMPLETIONS, "length_penalty", 2),
        (COMPLETIONS, "priority", 1),
        (COMPLETIONS, "thinking_token_budget", 5),
        (COMPLETIONS, "structured_outputs.whitespace_pattern", " "),
        (RESPONSES, "text.verbosity", "high"),
        (RESPONSES, "reasoning.summary", "concise"),
        (RESPONSES, "prompt_cache_options.prewarm", True),
        (RESPONSES, "min_tokens", -1),
        (MESSAGES, "thread", {"type": "create"}),
        (MESSAGES, "output_config.task_budget", {"type": "tokens", "total": 9}),
        (MESSAGES, "tool_choice.name", "f"),
        (MESSAGES, "thinking.type", "deep"),
        (COUNT, "mcp_servers", [{"name": "a"}]),
        ("/tokenize", "return_token_strs", True),
        ("/tokenize", "prompt", "a"),
    ],
)
def test_a_field_that_would_have_no_effect_is_refused(scripted, path, name, value):
    for key in reversed(name.split(".")):
        value = {key: value}
    assert scripted.refusal(path, asking(path, "a") | value).startswith(f"{name}: ")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"thinking": thinking(-1)}, "thinking.budget_tokens: expected"),
        ({"thinking": {"type": "disabled", "budget_tokens": 5}}, "thinking.budget_tokens: cannot"),
        ({"output_format": ONE, "output_config": {"format": ONE}}, "output_format: cannot"),
        (
            {"tools": [{"name": "f", "input_schema": {"not": ONE}, "strict": True}]},
            "tools: f: ",
        ),
        (
            {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
            "pyruntime does not support the 'clear_tool_uses_20250919' context management strategy",
        ),
    ],
)
def test_messages_refuses_what_it_cannot_follow(scripted, fields, cause):
    assert scripted.refusal(MESSAGES, {"messages": said("a"), **fields}).startswith(cause)
