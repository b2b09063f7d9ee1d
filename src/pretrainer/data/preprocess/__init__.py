"""Turns records into tokens, and splits them into training and validation data."""
