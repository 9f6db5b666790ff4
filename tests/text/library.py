def decode(tokenizer, ids):
    """The text by the `tokenizers` library, all at once."""
    return tokenizer._vocabulary.decode(ids, skip_special_tokens=True)
