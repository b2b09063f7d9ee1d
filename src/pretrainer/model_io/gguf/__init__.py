"""Writes GGUF files, which llama.cpp and Ollama run. Start reading at `export.py`.

An export streams blocks of rows with NumPy. Do not import torch or `transformers` on its path: they
alone would take more memory than the export does.
"""
