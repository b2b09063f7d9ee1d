"""Runs data tasks in a local process pool or on a Ray cluster.

A task goes from files to files. It may be killed and run again at any time, even while an earlier
attempt is still running, so it must be deterministic and write through `task_files.output_file`.
"""
