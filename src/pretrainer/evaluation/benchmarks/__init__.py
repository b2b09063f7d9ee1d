"""Benchmarks for language models: retrieval, multiple choice, open questions and `lm-eval`."""
