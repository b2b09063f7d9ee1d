"""Pretrainer's activation functions under TencentPretrain's names."""

from pretrainer.nn.activations import ACTIVATIONS

str2act = {name: ACTIVATIONS[name] for name in ("gelu", "gelu_fast", "relu", "silu", "linear")}
gelu, gelu_fast, relu, silu, linear = str2act.values()
