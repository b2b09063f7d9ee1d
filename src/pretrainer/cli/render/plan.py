"""Formats the result of `plan`."""

from typing import Any

from pretrainer.cli.render.ladder import forecast_lines, labelled
from pretrainer.core.console import byte_size, one_line, parameter_count, pluralize, quantity


def _rough_time(seconds: float) -> str:
    for unit, length, minimum in (("day", 86400, 4), ("hour", 3600, 3), ("minute", 60, 2)):
        if seconds >= minimum * length:
            return pluralize(round(seconds / length), unit)
    return pluralize(round(seconds), "second")


def _speed(estimate: dict[str, Any]) -> str:
    speed = f"{quantity(estimate['tokens_per_second'])} tokens/s"
    if estimate["seconds"] is None:
        return f"about {speed}"
    return f"about {_rough_time(estimate['seconds'])} at {speed}"


def _format_stages(stages: list[dict[str, Any]]) -> str:
    """Return indented lines for each stage and for the sources in it."""
    lines = []
    for index, stage in enumerate(stages):
        first, tokens = stage["first_step"], stage["tokens"]
        lines.append(
            f"stages[{index}], steps {first:,} to {first + stage['steps'] - 1:,}: "
            f"{stage['batch_size']:,} x {stage['seq_len']:,} ({quantity(tokens)} tokens)"
        )
        for source in stage["sources"]:
            share = f"{source['tokens'] / tokens:.1%} of the tokens"
            epochs = "" if source["epochs"] is None else f", {source['epochs']:.2f} epochs"
            lines.append(f"  {one_line(source['path'])}: {share}{epochs}")
    return "".join(f"\n{'':12}{line}" for line in lines)


def _schedule(plan: dict[str, Any]) -> str:
    parts = [f"peak learning rate {plan['lr']:g}"]
    if plan["steps"] is None:
        parts[0] += " (if it is auto, it changes with the number of steps)"
    warmup = f"warm-up over {100 * plan['warmup']:.3g}%" if plan["warmup"] else "no warm-up"
    parts += [plan["schedule"], warmup]
    if plan["decay"]:
        parts.append(f"decay over the last {100 * plan['decay']:.3g}%")
    if plan["lr_floor"]:
        parts.append(f"ending at {plan['lr'] * plan['lr_floor']:.2g}")
    return ", ".join(parts)


def format_plan(plan: dict[str, Any]) -> str:
    sizes = {name.replace("_", " "): size for name, size in plan["memory"].items() if size}
    parts = ", ".join(f"{name} {byte_size(size)}" for name, size in sizes.items())
    steps = f"steps of {plan['batch_size']:,} x {plan['seq_len']:,}"
    if plan["stages"]:
        steps = "steps"
    if plan["steps"] is None:
        steps += ", as many as the data gives"
    else:
        steps = f"{plan['steps']:,} {steps} ({quantity(plan['tokens'])} tokens)"
    lines = {
        "Model": f"{parameter_count(plan, 'parameters')}; {plan['model']}, "
        f"vocabulary {plan['vocab_size']:,}",
        "Run": f"{steps}, {plan['optimizer']}",
        "Schedule": _schedule(plan),
        "Devices": f"{plan['ranks']} x {plan['device']}; {plan['layout_text']}; "
        f"{plan['precision']}, {plan['step_text']}",
        "Memory": f"{byte_size(plan['memory_per_device'])} of {byte_size(plan['device_memory'])} "
        f"each{'' if plan['fits'] else ', which DOES NOT FIT'} ({parts})",
        "Checkpoint": byte_size(plan["checkpoint_bytes"]),
        "Time": _speed(plan),
    }
    if plan["prediction"]:
        lines |= forecast_lines(plan["prediction"])
    else:
        lines["Loss"] = "to predict it, run `sweep --ladder` and name its folder with --fit"
    lines["Suggested"] = "no layout fits. Add devices, or shrink the model or data.seq_len"
    if plan["stages"]:
        lines["Run"] += _format_stages(plan["stages"])
    if plan["fp8_layers"]:
        lines["Devices"] += f", float8 in {pluralize(plan['fp8_layers'], 'layer')}"
        lines["Time"] += ", without any gain from float8"
    if (best := plan["suggested"]) and best["layout_text"] == plan["layout_text"]:
        lines["Suggested"] = "this layout"
    elif best:
        settings = " ".join(f"{key}={str(value).lower()}" for key, value in best["keys"].items())
        lines["Suggested"] = (
            f"{best['layout_text']}: {byte_size(best['memory_per_device'])} each, {_speed(best)}"
            f"\n{'':12}{settings}"
        )
    return labelled(lines)
