"""Support for the command lines, files and Python objects of other training tools."""
