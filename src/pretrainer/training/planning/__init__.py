"""Decides every `auto` setting, estimates memory and time, and checks the parallel layout.

`resolve.py` is the entry point. It takes the choices that affect the result from `sizing.py`, and
those that only affect speed from `speed.py` and `kernel_choice.py`, and returns a `ResolvedRun`.
"""
