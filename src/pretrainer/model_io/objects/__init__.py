"""Writes models and tokenizers that were passed as Python objects to model folders in the cache."""
