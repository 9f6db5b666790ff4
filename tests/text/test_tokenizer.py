import json

import pytest
import tokenizers

from pyruntime.errors import InvalidArgument
from pyruntime.text.stream import TextStream
from pyruntime.text.tokenizer import Tokenizer
from tests import tiny
from tests.text.library import decode

TEXT = "It's 12345 o'clock,  isn'T it?\r\n\tCafe\u0301 猫 🦊<|endoftext|> and<|im_start|> on "


@pytest.fixture
def folder(tmp_path):
    tiny.save_tokenizer(tmp_path)
    return tmp_path


def test_special_tokens_are_added_on_request_and_never_decoded(byte_level):
    ids = byte_level.encode("a 猫")
    assert ids == [tiny.BEGIN_ID, *byte_level.encode("a 猫", add_special_tokens=False)]
    assert TextStream(byte_level, []).push([*ids, tiny.END_ID, 319, -1, 2**40]) == "a 猫"


def test_stored_truncation_and_padding_do_not_apply(folder, byte_level):
    stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    stored.enable_truncation(4)
    stored.enable_padding(length=500)
    (folder / "tokenizer.json").write_text(stored.to_str(), encoding="utf-8-sig")
    assert Tokenizer(folder).encode(TEXT) == byte_level.encode(TEXT)


@pytest.mark.parametrize(
    ("text", "message"), [(b"a", "expected text"), (None, "expected text"), ("\udcff", "surrogate")]
)
def test_what_is_not_text_is_refused(byte_level, text, message):
    for method in (byte_level.encode, byte_level.word_forms):
        with pytest.raises(InvalidArgument, match=message):
            method(text)


def test_a_word_has_forms_with_and_without_a_space(byte_level, sentence_piece):
    assert [decode(byte_level, form) for form in byte_level.word_forms("cat")] == ["cat", " cat"]
    tokenizer, ids = sentence_piece
    for word in ("cat", " cat"):
        assert sorted(tokenizer.word_forms(word)) == [[ids["cat"]], [ids["▁cat"]]]


def test_an_empty_word_is_refused(byte_level):
    with pytest.raises(InvalidArgument, match="bad_words: expected a word"):
        byte_level.word_forms("")


def test_a_missing_or_damaged_tokenizer_is_refused(folder):
    assert Tokenizer.exists_in(folder)
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(InvalidArgument, match="is damaged"):
        Tokenizer(folder)
    (folder / "tokenizer.json").unlink()
    assert not Tokenizer.exists_in(folder)
    with pytest.raises(InvalidArgument, match="has no tokenizer"):
        Tokenizer(folder)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_vocab_and_merges_encode_as_in_transformers(hub_model, tmp_path, name):
    import transformers

    path = hub_model("distilbert/distilgpt2") / "tokenizer.json"
    tokenizers.Tokenizer.from_file(str(path)).model.save(str(tmp_path))
    added = {"50257": {"content": "<|im_start|>", "special": True, "normalized": False}}
    config = {"tokenizer_class": name, "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    theirs = getattr(transformers, name).from_pretrained(tmp_path)
    merges = tmp_path / "merges.txt"
    merges.write_bytes(merges.read_bytes().replace(b"\n", b"\r\n"))
    ours = Tokenizer(tmp_path)
    ids = ours.encode(TEXT)
    assert ids == theirs.encode(TEXT)
    assert decode(ours, ids) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.hub
@pytest.mark.parametrize("repo", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_tokenizers_encode_as_in_transformers(hub_model, repo):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast.from_pretrained(hub_model(repo))
    assert Tokenizer(hub_model(repo)).encode(TEXT) == theirs.encode(TEXT)
