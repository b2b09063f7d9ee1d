"""Turns the bytes of a file into rows: decompression, decoding and file formats."""
