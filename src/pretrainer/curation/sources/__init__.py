"""Finds the files to curate, and extracts their documents."""
