"""Tokenizes a corpus file by file, so that the work is parallel, resumable and reusable.

A *segment* is the tokens of one file, or of one part of a large file. It holds every record and
depends on no other file. Segments are stored in *blocks* of bounded size, which small files share.

`build.py` runs the stages: `encode.py` makes the missing segments, `select.py` assigns their
records to training or validation, and `assemble.py` joins the selections into the corpus.
"""
