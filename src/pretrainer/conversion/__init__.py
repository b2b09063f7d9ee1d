"""Inspecting anyone's checkpoint, and copying it without its pickles. None of it needs torch."""
