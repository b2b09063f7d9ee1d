"""The run's output folder: its manifest, its lock and its disk space."""
