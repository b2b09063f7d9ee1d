"""One reader per file format. Each yields the text of a record with its line or row."""
