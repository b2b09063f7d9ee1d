"""Turns stored tokens into batches: windows, packing, shuffling and collation."""
