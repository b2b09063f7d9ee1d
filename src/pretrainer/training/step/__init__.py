"""Variants of the forward and backward pass that the trainer can switch on."""
