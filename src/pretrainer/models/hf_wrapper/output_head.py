"""Gets a `transformers` language model's logits as `LazyLogits`, without computing them whole.

Many classes scale, cap or shift the result of their output layer, and each names the setting in its
own way. So that function is measured, by replacing the layer's result with known numbers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pretrainer.nn.distillation_loss import LazyLogits
from pretrainer.nn.loss import cap_logits

HUGE = 1e9  # a logit that any cap saturates at
MIN_SHIFT = -1e4  # which rules a token out as -inf would, but keeps the arithmetic finite


@dataclass(frozen=True)
class OutputHead:
    """A model whose logits are `cap_logits(scale * layer(hidden), cap) + shift`."""

    layer: nn.Linear
    classes: int  # the logits that the model keeps, which may be fewer than the layer's
    scale: float
    cap: float | None
    shift: Tensor | None  # never together with a cap

    def lazy_logits(self, forward: Callable[[], Any]) -> tuple[LazyLogits, Any]:
        """Return the logits and the result of `forward`, in which the layer sees few tokens."""
        captured: list[Tensor] = []

        def capture(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            captured.append(inputs[0])
            return inputs[0][:, :1]

        with self.layer.register_forward_pre_hook(capture):
            outputs = forward()
        hidden = captured[0].flatten(0, 1)
        weight: Tensor = self.layer.weight
        bias: Tensor | None = self.layer.bias
        if self.classes < len(weight):
            weight, bias = weight[: self.classes], None if bias is None else bias[: self.classes]
        if self.scale != 1:
            hidden, bias = hidden * self.scale, None if bias is None else bias * self.scale
        if self.shift is not None:
            bias = self.shift if bias is None else bias + self.shift
        return LazyLogits(hidden, weight, bias, self.cap), outputs


def measure_output_head(
    layer: Any, logits_of_four_tokens: Callable[[], Tensor]
) -> OutputHead | None:
    """Find how a model turns `layer`'s result into logits. Return None if `OutputHead` cannot.

    `logits_of_four_tokens` runs the model in fp32, on one row.
    """
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        return None
    rows = len(layer.weight)
    known = torch.empty(4, rows)
    known[:3] = torch.tensor([[0.0], [1.0], [HUGE]])
    known[3] = torch.linspace(-50, 50, rows)
    shapes = []

    def replace(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        shapes.append(output.shape)
        return known[None].to(output, copy=True) if output.shape == (1, 4, rows) else output

    with layer.register_forward_hook(replace):
        logits = logits_of_four_tokens()
    if shapes != [(1, 4, rows)] or logits.shape[:-1] != (1, 4):
        return None
    device, classes = logits.device, logits.shape[-1]
    shift, *others = logits[0].cpu().clamp(min=MIN_SHIFT)
    allowed = shift > MIN_SHIFT
    at_one, at_huge, on_ramp = (values[allowed] - shift[allowed] for values in others)
    scale, cap = at_one.median().item(), None
    if scale < (limit := at_huge.median().item()) < math.sqrt(HUGE) * scale:
        scale, cap = limit * math.atanh(scale / limit), limit
    expected = cap_logits(scale * known[3, :classes][allowed], cap)
    shifted = bool(shift.any())
    if (cap and shifted) or not torch.allclose(on_ramp, expected, rtol=1e-4, atol=1e-4):
        return None
    return OutputHead(layer, classes, scale, cap, shift.to(device) if shifted else None)
