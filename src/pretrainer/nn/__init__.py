"""The layers that models are composed from, with their fast paths."""
