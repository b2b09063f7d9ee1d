"""Writes model folders, and uploads them to the Hugging Face Hub."""
