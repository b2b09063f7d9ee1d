"""The forward and backward passes of one optimizer step, and their variants."""
