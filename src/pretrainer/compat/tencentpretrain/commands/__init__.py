"""The functions that run TencentPretrain's scripts, by calling Pretrainer's Python API."""
