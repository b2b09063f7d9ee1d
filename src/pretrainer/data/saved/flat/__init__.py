"""Reads the flat token files of Megatron, nanoGPT, llm.c and OLMo in place.

`find` lists the files, and `formats` maps each one. `scan` finds a file's documents, `index` joins
and splits those of a whole corpus, and `corpus` caches that index and opens it as a dataset.
"""
