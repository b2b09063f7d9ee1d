"""Whole models: how they are described, built, initialised and parallelised."""
