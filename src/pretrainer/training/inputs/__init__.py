"""Gives a run its tokenizer, its processor and its prepared corpora."""
