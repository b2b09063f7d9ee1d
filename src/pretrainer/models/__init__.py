"""Whole models, their families and their sizes."""
