"""Runs a trained model on new inputs: generation, mask filling, embeddings and predictions."""
