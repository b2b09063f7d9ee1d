"""Reads and prepares corpora of images or audio, with optional texts or labels."""
