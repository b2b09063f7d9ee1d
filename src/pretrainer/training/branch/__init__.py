"""Starts a new run from another run's checkpoint. `start.py` has the order of the steps."""
