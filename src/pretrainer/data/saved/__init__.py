"""Corpora that are already token ids: those of `prepare --save`, and other tools' flat files."""
