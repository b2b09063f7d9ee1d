"""Training objectives, one per file. `base.py` has the interface."""
