"""Formats the results of commands for a terminal."""
