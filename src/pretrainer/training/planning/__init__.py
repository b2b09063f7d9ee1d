"""Decides every `auto` setting, estimates memory and time, and checks the parallel layout."""
