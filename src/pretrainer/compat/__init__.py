"""Other tools' flags, names and files, translated into ours."""
