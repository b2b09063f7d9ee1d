"""Import from and export to Hugging Face model folders."""
