import functools

import pytest

from pyruntime import LLM
from tests.generating import BACKENDS, SMALL
from tests.masks import Vocabulary, tiny_tokenizer

MARKS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "<|python_start|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[THINK]",
    "[/THINK]",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<|channel|>",
    "<|message|>",
    "<|start|>",
    "<|constrain|>",
    "<|tool_call>",
    "<tool_call|>",
    '<|"|>',
    "<|channel>",
    "<channel|>",
    "<|tool_call|>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
]


@pytest.fixture(scope="module", params=BACKENDS)
def each_llm(request, tiny):
    """The tiny Llama on each back end."""
    dtype = "float32" if request.param == "cpu" else "bfloat16"
    with LLM(tiny("llama")[0], request.param, dtype, message_format="hermes", **SMALL) as llm:
        yield llm


@pytest.fixture(scope="session")
def vocabularies():
    """With a token for each mark, or with none. The end token is not gpt-oss's <|end|>."""

    @functools.cache
    def make(marks=True, special=False):
        # Those with a newline are plain text, and let a random walk find the end of an XML value.
        tokenizer = tiny_tokenizer([*(MARKS if marks else ["</arg_value>\n"]), "\n</parameter>\n"])
        tokenizer.add_special_tokens(MARKS * special)
        return Vocabulary(tokenizer, end_ids=[tokenizer.token_to_id("<|pad|>")])

    return make


@pytest.fixture
def vocabulary(vocabularies):
    return vocabularies()


@pytest.fixture(scope="session")
def validate():
    jsonschema = pytest.importorskip("jsonschema")
    checker = jsonschema.FormatChecker(["uuid"])
    return lambda value, schema: jsonschema.Draft202012Validator(
        schema, format_checker=checker
    ).validate(value)
