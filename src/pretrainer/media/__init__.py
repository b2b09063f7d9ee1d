"""Decoding and preprocessing images and audio as NumPy arrays, without torch."""
