"""What a model is trained to do. One file per objective."""
