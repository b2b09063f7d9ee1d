"""Parses the bytes of a file into rows: decompression, text decoding and the file formats."""
