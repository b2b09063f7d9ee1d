"""The layers that models are composed from. Each is built from its own config in `nn.config`."""
