"""The VQGAN that turns an image into VQ tokens, and its training."""
