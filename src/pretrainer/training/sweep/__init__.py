"""Trains several runs in one folder: a grid, a scaling ladder, or the folds of a cross-validation.

`runner.py` is the place to start reading.
"""
