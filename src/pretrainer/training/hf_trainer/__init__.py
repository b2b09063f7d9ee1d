"""Resumes a run that the `transformers` Trainer started."""
