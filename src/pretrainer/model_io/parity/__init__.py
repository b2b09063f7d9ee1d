"""Checks that `transformers` gives the same token ids and logits as Pretrainer."""
