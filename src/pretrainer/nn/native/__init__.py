"""Kernels in C for x86 processors. Tests compare each with its plain PyTorch equivalent."""
