"""Wraps the models that use the `transformers` implementation."""
