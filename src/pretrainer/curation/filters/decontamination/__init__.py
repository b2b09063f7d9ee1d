"""Removes the documents that overlap an evaluation set."""
