"""Scores each document's quality, with a model that is trained here or given by the user."""
