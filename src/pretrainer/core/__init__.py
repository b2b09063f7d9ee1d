"""Utilities that every layer uses: errors, registries, config parsing, files and logging."""
