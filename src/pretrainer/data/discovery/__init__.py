"""Turns a path, a glob, a URL or a dataset name into a list of local files."""
