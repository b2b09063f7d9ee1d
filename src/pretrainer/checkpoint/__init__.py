"""Atomic, verified, pickle-free checkpoints."""
