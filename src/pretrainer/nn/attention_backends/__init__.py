"""The implementations of attention, and the choice among them. All compute the same function."""
