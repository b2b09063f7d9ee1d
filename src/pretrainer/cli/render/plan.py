"""Formats the result of `plan`."""

import json
from typing import Any

from pretrainer.core.console import byte_size, pluralize, quantity


def _rough_time(seconds: float) -> str:
    for unit, length, minimum in (("day", 86400, 4), ("hour", 3600, 3), ("minute", 60, 2)):
        if seconds >= minimum * length:
            return pluralize(round(seconds / length), unit)
    return pluralize(round(seconds), "second")


def format_plan(plan: dict[str, Any]) -> str:
    sizes = {name.replace("_", " "): size for name, size in plan["memory"].items() if size}
    parts = ", ".join(f"{name} {byte_size(size)}" for name, size in sizes.items())
    recompute = ", activation checkpointing" if plan["activation_checkpointing"] else ""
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
        "Time": f"about {_rough_time(plan['seconds'])} "
        f"at {quantity(plan['tokens_per_second'])} tokens/s",
        "Suggested": "no layout fits. Add devices, or shrink the model or data.seq_len",
    }
    if plan["fp8_layers"]:
        lines["Devices"] += f", float8 in {pluralize(plan['fp8_layers'], 'layer')}"
        lines["Time"] += ", without any gain from float8"
    if (best := plan["suggested"]) and best["layout_text"] == plan["layout_text"]:
        lines["Suggested"] = "this layout"
    elif best:
        keys = " ".join(f"{key}={json.dumps(value)}" for key, value in best["keys"].items())
        lines["Suggested"] = (
            f"{best['layout_text']}: {byte_size(best['memory_per_device'])} each, about "
            f"{_rough_time(best['seconds'])}\n{'':12}{keys}"
        )
    return "\n".join(f"{name + ':':12}{text}" for name, text in lines.items())
