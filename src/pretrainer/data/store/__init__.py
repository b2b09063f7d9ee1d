"""Stores tokenized records on disk, and memory-maps them."""
