"""Inspecting any tool's checkpoint, and converting its pickles to safetensors, without torch."""
