"""Translates configs and weight names between Pretrainer and `transformers`."""
