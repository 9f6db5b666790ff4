"""From logits to tokens: sampling, penalties, word lists and beam search."""
