"""Reads the files of fine-tuning tasks as items: texts to tokenize, and their labels."""
