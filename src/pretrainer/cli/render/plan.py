"""The result of `plan` as a person reads it."""

import json
from typing import Any

from pretrainer.core.console import byte_size, counted, quantity


def _time(seconds: float) -> str:
    for unit, length, least in (("day", 86400, 4), ("hour", 3600, 3), ("minute", 60, 2)):
        if seconds >= least * length:
            return counted(round(seconds / length), unit)
    return counted(round(seconds), "second")


def show_forecast(plan: dict[str, Any]) -> str:
    sizes = {name.replace("_", " "): size for name, size in plan["memory"].items() if size}
    parts = ", ".join(f"{name} {byte_size(size)}" for name, size in sizes.items())
    recompute = ", activation checkpointing" * plan["activation_checkpointing"]
    lines = {
        "Model": f"{quantity(plan['parameters'])} parameters; {plan['model']}, "
        f"vocabulary {plan['vocab_size']:,}",
        "Run": f"{plan['steps']:,} steps of {plan['batch_size']:,} x {plan['seq_len']:,} "
        f"({quantity(plan['tokens'])} tokens), {plan['optimizer']}",
        "Devices": f"{plan['ranks']} x {plan['device']}; {plan['layout_text']}; "
        f"{plan['precision']}, micro-batch {plan['micro_batch_size']}{recompute}",
        "Memory": f"{byte_size(plan['memory_per_device'])} of {byte_size(plan['device_memory'])} "
        f"each{'' if plan['fits'] else ', which DOES NOT FIT'} ({parts})",
        "Checkpoint": byte_size(plan["checkpoint_bytes"]),
        "Time": f"about {_time(plan['seconds'])} at {quantity(plan['tokens_per_second'])} tokens/s",
        "Suggested": "no layout fits. Add devices, or shrink the model or data.seq_len",
    }
    if (best := plan["suggested"]) and best["layout_text"] == plan["layout_text"]:
        lines["Suggested"] = "this layout"
    elif best:
        keys = " ".join(f"{key}={json.dumps(value)}" for key, value in best["keys"].items())
        lines["Suggested"] = (
            f"{best['layout_text']}: {byte_size(best['memory_per_device'])} each, about "
            f"{_time(best['seconds'])}\n{'':12}{keys}"
        )
    return "\n".join(f"{name + ':':12}{text}" for name, text in lines.items())
