"""Scaling laws: what a ladder of small runs says about a large one.

`training/sweep/ladder.py` is the place to start reading. It has `runs.py` lay out the run that
each model size gets from a budget, and `search.py` find each budget's best size and learning rate.
`stored.py` keeps those, `curves.py` fits them, and `forecast.py` describes the large run.
"""
