"""Runs a training job. `launch.py` starts the ranks, and `run.py` shows what each one does."""
