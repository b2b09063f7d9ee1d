"""Makes a new model from stored ones, by averaging or by changing the vocabulary."""
