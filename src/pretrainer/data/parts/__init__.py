"""Divides large files into parts that tasks read independently."""
