"""The cases of canitoolcall, read from its package, whole and split at every point."""

import json

import pytest

from tests.frontend.parsing.feeding import parse

# The format of each family, or of each variant where a family has several.
OUR_FORMATS = {
    "qwen3-hermes": "hermes",
    "qwen3-xml": "qwen-xml",
    "llama3-json": "llama3",
    "llama4-pythonic": "llama4",
    "v3": "mistral-v3",
    "mistral": "mistral-v11",
    "deepseek-v3": "deepseek-v3",
    "deepseek-v31": "deepseek-v3.1",
    "gpt-oss": "gpt-oss",
    "gemma4": "gemma-4",
    "glm45-newline": "glm-4.5",
    "glm": "glm-4.7",
}
_SPACE = "drops the space before a call, which gemma4/sglang-text-before-call keeps"
_ONLY_SPACE = "drops spaces that are all the text before a call; a stream has sent them by then"
DISPUTED = {
    "qwen3-hermes/sglang-text-before-call-with-space": _SPACE,
    "gemma4/vllm-text-before-call": _SPACE,
    "glm/glm45-vllm-newline-format-content-before": _SPACE,
    "glm/glm47-vllm-whitespace-only-content": _ONLY_SPACE,
    "llama/l4-truncated-missing-close-bracket": (
        "drops a complete call because the next is cut; the suite's own specification keeps it"
    ),
}
# The suite also forbids any delta of a call that turns out cut or malformed. That would hold every
# call back until its end. We stream it, and leave it out of the message, which is what is judged.
STREAMED_BUT_NOT_IN_THE_MESSAGE = 19


@pytest.fixture(scope="module")
def results():
    """For each case of our formats: the case, the message, and the stream."""
    fixtures = pytest.importorskip("canitoolcall.fixtures")
    families, results = fixtures.load_families(), {}
    for case in fixtures.load_fixtures():
        family = families[case.family]
        model = next(each for each in family.reference_models if each.repo == case.models[0])
        if name := OUR_FORMATS.get(model.variant, OUR_FORMATS.get(case.family)):
            prompt_end = case.generation_prompt or model.default_generation_prompt
            special = frozenset(family.markers)
            results[case.id] = case, *parse(name, case.raw_output, case.tools, prompt_end, special)
    return results


def passes(case, message):
    content, reasoning, calls = message
    if case.expected is None:
        return not calls and "no_tool_calls" in case.expected_error.accept
    expected = case.expected
    wanted = [(call.name, call.arguments) for call in expected.tool_calls]
    return (
        content == (expected.content or "")
        and reasoning == (expected.reasoning_content or "")
        and calls == wanted
        and booleans(calls) == booleans(wanted)
    )


def booleans(calls):
    """Python takes True for 1."""
    return [{key for key in values if isinstance(values[key], bool)} for _, values in calls]


def test_every_case_passes_but_the_disputed(results):
    failed = {name for name, (case, message, _) in results.items() if not passes(case, message)}
    assert len(results) == 364
    assert failed == set(DISPUTED)


def test_the_disputed_cases_differ_only_as_stated(results):
    for name, reason in DISPUTED.items():
        case, (content, _, calls), _ = results[name]
        assert len(calls) == 1
        kept = {_SPACE: f"{case.expected and case.expected.content} ", _ONLY_SPACE: "  \n  "}
        assert content == kept.get(reason, "")


def test_streams_hold_the_calls_of_the_message_and_at_most_one_unfinished(results):
    unfinished = 0
    for case, message, stream in results.values():
        complete, extra = stream[2][: len(message[2])], stream[2][len(message[2]) :]
        assert [(name, json.loads(text)) for name, text in complete] == message[2]
        assert len(extra) <= (case.expected is None or "truncated" in case.tags), case.id
        unfinished += len(extra)
    assert unfinished == STREAMED_BUT_NOT_IN_THE_MESSAGE
