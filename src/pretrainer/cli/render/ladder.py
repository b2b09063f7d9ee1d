"""Formats a ladder's result, and the forecast that `plan` shares with it."""

import shlex
from collections.abc import Mapping
from typing import Any

from pretrainer.core.console import one_line, parameter_count, quantity


def labelled(lines: Mapping[str, str]) -> str:
    return "\n".join(f"{name + ':':12}{text}" for name, text in lines.items())


def forecast_lines(prediction: Mapping[str, Any]) -> dict[str, str]:
    from pretrainer.training.scaling_law.stored import format_flops

    low, high = prediction["loss_range"]
    loss = f"{prediction['loss']:.3f}, probably within {low:.3f} to {high:.3f}"
    if not prediction["reliable"]:
        loss += "; NOT RELIABLE, see the warnings"
    reach, test = prediction["extrapolation"], prediction["backtest"]
    times = quantity(reach) if reach >= 10 else f"{reach:.2g}"
    return {
        "Loss": loss,
        "Compute": f"{format_flops(prediction['flops'])} FLOPs, {times} times the ladder's largest "
        f"budget; {prediction['epochs']:,.1f} epochs of its data",
        "Back-test": f"predicting {format_flops(test['flops'])} FLOPs from the smaller budgets, "
        f"the loss was off by {test['loss']['error']:+z.1%}, the size by "
        f"{test['parameters']['error']:+z.0%} and the learning rate by "
        f"{test['lr']['error']:+z.0%}",
        "Keys": one_line(shlex.join(prediction["overrides"])),
    }


def format_ladder(result: Mapping[str, Any]) -> str:
    """Format each budget's optimum, the cause of each failure, and the forecast."""
    from pretrainer.training.scaling_law.stored import format_flops

    prediction = result["prediction"]
    row = "{:>8}  {:>7}  {:>10}  {:>7}  {:>8}  {}".format
    lines = [row("FLOPs", "loss", "parameters", "tokens", "lr", "best trial")]
    for x in [*result["budgets"], prediction | {"run": "(forecast)"}]:
        sizes = parameter_count(x), quantity(x["tokens"])
        lines.append(
            row(format_flops(x["flops"]), f"{x['loss']:.4f}", *sizes, f"{x['lr']:.2g}", x["run"])
        )
    lines.append("A budget's size, tokens and learning rate are interpolated between its trials.")
    lines += [f"{x['run']} failed: {one_line(x['error'])}" for x in result["trials"] if x["error"]]
    forecast = forecast_lines(prediction) | {"Curves": one_line(result["page"])}
    advice = "To train that run, give `pretrainer train` the ladder's keys, these and a new out."
    return "\n".join([*lines, "", labelled(forecast), "", advice])
