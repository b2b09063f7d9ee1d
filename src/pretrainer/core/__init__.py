"""Errors, registries, config loading, files and the terminal: what every layer uses."""
