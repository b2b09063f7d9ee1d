"""The `pretrainer` command."""
