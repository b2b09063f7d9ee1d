"""Downstream tasks: objectives whose answers are judged, and written out by `predict`."""
