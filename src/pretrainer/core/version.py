"""The package's version. It is not read from the metadata, which an uninstalled checkout lacks."""

__version__ = "0.2.0"
