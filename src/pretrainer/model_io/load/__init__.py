"""Finds a stored model and reads it."""
