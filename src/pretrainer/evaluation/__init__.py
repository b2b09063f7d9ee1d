"""Scoring a model on validation data and benchmarks, and predicting with a fine-tuned model."""
