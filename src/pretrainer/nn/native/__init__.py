"""Kernels in C for x86 processors. Each has a plain twin in PyTorch, which tests hold it to."""
