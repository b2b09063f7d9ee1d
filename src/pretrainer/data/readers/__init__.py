"""Turns the rows of files into records: documents, conversations and table rows."""
