"""The parts of `soak.py`. Start reading at `scenario.py`, and then `training.py`."""
