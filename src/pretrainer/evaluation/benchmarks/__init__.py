"""Measuring what a language model can do: retrieval, multiple choice, questions, `lm-eval`."""
