import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers

from pyruntime.decoding import grammar as module
from pyruntime.decoding.grammar import GrammarCompiler, MaskRequest
from pyruntime.errors import InvalidArgument
from pyruntime.frontend.grammars import build_grammar
from pyruntime.frontend.parsing import FORMATS
from tests.frontend.parsing.feeding import tool
from tests.masks import Vocabulary, allowed, tiny_tokenizer
from tests.tiny import END_ID, PAD_ID, TOKENIZER_SIZE

ENDS = [PAD_ID, END_ID]
DIGITS = 'start: /[0-9]{2,3}/ "!"'


@pytest.fixture
def vocabulary():
    return Vocabulary(tiny_tokenizer(), ENDS, padding=21)


@pytest.fixture
def compiled(monkeypatch):
    """The grammars that llguidance is asked to compile."""
    grammars, compile_grammar = [], GrammarCompiler._compile

    def counting(self, grammar):
        grammars.append(grammar)
        return compile_grammar(self, grammar)

    monkeypatch.setattr(GrammarCompiler, "_compile", counting)
    return grammars


def spelled(vocabulary, rows):
    """What each row allows, with $ for an end token."""
    decode = vocabulary.tokenizer.decode
    return ["".join(sorted(decode([token]) or "$" for token in row)) for row in rows]


def test_every_end_token_is_allowed_at_the_end_and_padding_never(vocabulary):
    (row,) = vocabulary.masks(vocabulary.compiler.matcher("start: /(?s:.*)/"))
    assert vocabulary.compiler.mask_words == 11
    assert set(ENDS) <= set(row) and row.max() == TOKENIZER_SIZE - 1


@pytest.mark.parametrize("end", ENDS)
def test_a_matcher_bears_steps_after_its_end(end, vocabulary):
    matcher = vocabulary.compiler.matcher("start: /[0-9]+/")
    for tokens in ([*vocabulary.encode("1"), end], [end], [end, end]):
        assert spelled(vocabulary, vocabulary.masks(matcher, tokens)) == ["$$"]


def test_a_batch_writes_each_requests_rows_and_no_others(vocabulary):
    compiler, encode = vocabulary.compiler, vocabulary.encode
    matchers = [compiler.matcher(DIGITS) for _ in range(4)]
    requests = [
        MaskRequest(matchers[0], encode("123"), [], 11),
        MaskRequest(matchers[1], encode("1"), [*encode("2!"), END_ID], 0),
        MaskRequest(matchers[2], [], encode("1x2"), 5),
        MaskRequest(matchers[3], np.array(encode("12")), np.array([], np.int32), 10),
    ]
    out = np.zeros((12, compiler.mask_words), np.int32)
    assert compiler.fill_masks(requests, out) == {}
    digits = "0123456789"
    assert spelled(vocabulary, map(allowed, out)) == [
        *(digits, f"!{digits}", "$$", "$$", ""),
        *(digits, digits, "$$", "$$", ""),
        *(f"!{digits}", "!"),
    ]
    after = [vocabulary.masks(matcher, encode("7"))[0] for matcher in matchers[1:3]]
    assert spelled(vocabulary, after) == [f"!{digits}", digits]  # the drafts have left no trace


def test_rows_outside_the_array_are_refused(vocabulary):
    out = np.zeros((2, vocabulary.compiler.mask_words), np.int32)
    with pytest.raises(IndexError):
        vocabulary.compiler.fill_masks([(vocabulary.compiler.matcher(DIGITS), [], [5, 6], 0)], out)
    assert vocabulary.compiler.fill_masks([], out) == {}


def test_a_failed_matcher_is_reported_and_harms_no_other(vocabulary, compiled):
    compiler = vocabulary.compiler
    good, bad = compiler.matcher(DIGITS), compiler.matcher(DIGITS)
    out = np.zeros((2, compiler.mask_words), np.int32)
    for text in ("x", ""):
        errors = compiler.fill_masks(
            [(good, [], [], 0), (bad, vocabulary.encode(text), [], 1)], out
        )
        assert list(errors) == [1] and "doesn't satisfy the grammar" in errors[1]
        assert spelled(vocabulary, map(allowed, out)) == ["0123456789", "$$"]
    compiler.matcher(DIGITS)
    assert compiled == [DIGITS] * 2  # later requests do not inherit its lexer


@pytest.mark.parametrize(
    ("grammar", "cause"), [("start: /(ab/", "unclosed"), ("start: <x>", "<x>")]
)
def test_a_bad_grammar_is_refused_with_the_cause(grammar, cause, vocabulary):
    with pytest.raises(InvalidArgument, match=f"^regex: .*{cause}"):
        vocabulary.compiler.check(grammar, "regex")


def test_the_cache_keeps_the_most_recent_grammars(vocabulary, compiled, monkeypatch):
    monkeypatch.setattr(module, "CACHED_GRAMMARS", 2)
    for letter in "abacab":
        vocabulary.compiler.check(f'start: "{letter}"', "grammar")
        vocabulary.compiler.matcher(f'start: "{letter}"')
    assert compiled == [f'start: "{letter}"' for letter in "abcb"]


def test_a_lexer_is_shared_by_a_few_matchers_only(vocabulary, compiled):
    for _ in range(3 * module.COPIES_OF_A_GRAMMAR):
        vocabulary.compiler.check(DIGITS, "grammar")
        vocabulary.compiler.matcher(DIGITS)
    assert len(compiled) == 3


def test_threads_share_a_compiler(vocabulary):
    def first_mask(index):
        return vocabulary.masks(vocabulary.compiler.matcher(f'start: "{index % 10}"'))[0]

    with ThreadPoolExecutor(4) as pool:
        assert "".join(spelled(vocabulary, pool.map(first_mask, range(200)))) == "0123456789" * 20


def test_added_tokens_that_the_model_lacks_are_left_out(vocabulary):
    compiler = GrammarCompiler(tiny_tokenizer(["<image>"]).to_str(), TOKENIZER_SIZE, ENDS)
    with pytest.raises(InvalidArgument, match="<image>"):
        compiler.check("start: <image>", "grammar")
    with pytest.raises(InvalidArgument, match="end token"):
        GrammarCompiler(vocabulary.tokenizer.to_str(), TOKENIZER_SIZE, [])


@pytest.mark.hub
def test_a_real_vocabulary_allows_what_a_model_writes(hub_model):
    folder = hub_model("HuggingFaceTB/SmolLM3-3B", ["tokenizer.json"])
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(['<|"|>'])
    vocabulary = Vocabulary(tokenizer, [tokenizer.token_to_id("<|im_end|>")])
    code = 'if a < b:\n    print("é")\n'
    tools = [tool("run", code={"type": "string", "maxLength": 1000})]
    call = json.dumps({"name": "run", "arguments": {"code": code}}, ensure_ascii=False)
    for name, text in {
        "hermes": f"<think>\nA call.\n</think>\n\n<tool_call>\n{call}\n</tool_call>",
        "qwen-xml": f"<tool_call>\n<function=run>\n<parameter=code>\n{code}\n</parameter>\n"
        "</function>\n</tool_call>",
        "gemma-4": f'<|tool_call>call:run{{code:<|"|>{code}<|"|>}}<tool_call|>',
    }.items():
        grammar = build_grammar(FORMATS[name], "", vocabulary.added, tools=tools, tool_choice="run")
        ids = [*vocabulary.encode(text), *vocabulary.end_ids]
        rows = vocabulary.masks(vocabulary.compiler.matcher(grammar), (), ids[:-1])
        assert [token for token, row in zip(ids, rows, strict=True) if token not in row] == []
