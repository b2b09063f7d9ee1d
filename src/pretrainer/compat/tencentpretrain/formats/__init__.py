"""Readers for TencentPretrain's checkpoints, datasets and corpora."""
