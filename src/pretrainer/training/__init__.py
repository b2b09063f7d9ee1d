"""The one trainer: planning a run, the loop, and its callbacks."""
