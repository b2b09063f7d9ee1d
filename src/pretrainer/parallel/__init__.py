"""Distributed training: starting ranks, process groups, the device mesh and failure detection."""
