"""Corpora of images or audio, each perhaps with a text or a label."""
