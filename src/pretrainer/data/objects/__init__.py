"""Writes data that was passed as a Python object to files, which are then read like any others."""
