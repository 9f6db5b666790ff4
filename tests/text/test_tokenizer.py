import json
import threading
import time

import numpy as np
import pytest
import tokenizers

from pyruntime.errors import InvalidArgument
from pyruntime.text.stream import TextStream
from pyruntime.text.tokenizer import Tokenizer
from tests import tiny
from tests.text.library import configure, decode

TEXT = "It's 12345 o'clock,  isn'T it?\r\n\tCafe\u0301 猫 🦊<|endoftext|> and<|im_start|> on "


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


@pytest.mark.parametrize("word", ["Müller", "café", "ñ!", "Ã©", "Ġorġ", "São Paulo", "猫ü"])
@pytest.mark.parametrize("repeated_in_vocabulary", [False, True])
def test_an_added_word_is_decoded_as_it_is_written(folder, word, repeated_in_vocabulary):
    stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    stored.add_tokens([word])
    content = json.loads(stored.to_str())
    if repeated_in_vocabulary and word not in ("Ã©", "Ġorġ"):  # which there spell other bytes
        content["model"]["vocab"][word] = tiny.TOKENIZER_SIZE
    (folder / "tokenizer.json").write_text(json.dumps(content))
    tokenizer, text = Tokenizer(folder), f"{word} and {word}"
    ids = tokenizer.encode(text)
    assert ids.count(tiny.TOKENIZER_SIZE) == 2
    assert TextStream(tokenizer, []).push(ids) == text
    assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("word", ["a b", "a\xad", "\u0144", "猫"])
def test_a_token_outside_the_byte_alphabet_is_its_own_text(folder, word):
    content = json.loads((folder / "tokenizer.json").read_text())
    content["model"]["vocab"][word] = tiny.TOKENIZER_SIZE
    (folder / "tokenizer.json").write_text(json.dumps(content))
    tokenizer = Tokenizer(folder)
    assert tokenizer.decode([*tokenizer.encode("é ü"), tiny.TOKENIZER_SIZE]) == f"é ü{word}"


def test_an_added_letter_that_names_a_byte_stays_that_byte(folder):
    stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    stored.add_tokens(["ç"])  # the first byte of 猫
    stored.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(folder)
    assert tokenizer.decode(tokenizer.encode("猫")) == "猫"


def test_the_end_tokens_of_the_files_join_the_models(folder):
    assert Tokenizer(folder, [7, tiny.END_ID]).end_ids == (7, tiny.END_ID)
    configure(folder, eos_token={"__type": "AddedToken", "content": "<|turn|>"})
    assert Tokenizer(folder, [7]).end_ids == (7, 300)
    assert Tokenizer(folder, [7], vocab_size=300).end_ids == (7,)
    configure(folder, eos_token="<|end|>")
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<|pad|>"}')
    assert Tokenizer(folder).end_ids == (tiny.END_ID, tiny.PAD_ID)
    configure(folder, eos_token=None)
    assert Tokenizer(folder).end_ids == (tiny.PAD_ID,)


@pytest.mark.parametrize("as_chat", [False, True])
def test_other_threads_run_while_a_long_text_is_encoded(byte_level, as_chat, collector_off):
    text = "The quick brown fox. " * 40_000
    messages = [{"role": "user", "content": text}]
    encode, prompt = (byte_level.encode_chat, messages) if as_chat else (byte_level.encode, text)
    byte_level.encode_chat([{"role": "user", "content": "Imports Jinja."}])
    worker = threading.Thread(target=encode, args=[prompt])
    ticks = [time.perf_counter()]
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        ticks.append(time.perf_counter())
    ticks.append(time.perf_counter())
    assert np.diff(ticks).max() < (ticks[-1] - ticks[0]) / 2


def test_decode_keeps_special_tokens_on_request(byte_level, sentence_piece):
    ids = np.array([*byte_level.encode("a 猫<|end|>"), 319])
    assert byte_level.decode(ids) == "a 猫"
    assert byte_level.decode(ids, skip_special_tokens=False) == "<|begin|>a 猫<|end|>"
    assert byte_level.pieces_with_specials[tiny.END_ID] == b"<|end|>"
    assert byte_level.decode([]) == ""
    tokenizer, ids = sentence_piece
    tokens = [ids["<s>"], ids["▁red"], ids["<0xE7>"], ids["<0x8C>"]]
    assert tokenizer.decode(tokens) == "red\ufffd\ufffd"
    assert tokenizer.decode(tokens, skip_special_tokens=False) == "<s> red\ufffd\ufffd"


@pytest.mark.parametrize("ids", [5, None, "ab", b"ab", [-1], [320], [1.0], [True], [[1]], ["1"]])
def test_decode_refuses_what_is_no_list_of_ids(folder, ids):
    with pytest.raises(InvalidArgument, match=r"ids(\[0\])?: expected a"):
        Tokenizer(folder, vocab_size=320).decode(ids)


def test_the_json_form_holds_what_the_other_files_changed(folder):
    configure(folder, tokenizer_class="Qwen2Tokenizer")
    ours = Tokenizer(folder)
    assert tokenizers.Tokenizer.from_str(ours.to_json()).encode(TEXT).ids == ours.encode(TEXT)
    assert 300 in ours.encode(TEXT)
