"""State what the results settle: the goals, the ratios to the peers, and each choice's winner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

MFU_GOAL = 0.52  # in bf16, on an H100
FLOAT8_GOAL = 1.25  # times the throughput in bf16
MIN_GAIN = 1.02  # a smaller lead may be noise, so the default stays
MAX_ERROR_RATIO = 3  # a loss whose gradient is this much further off than the default's cannot win
GOAL_MODELS = ("1b", "7b-8-layers", "llama-7b")
FLOAT8_RECIPES = ("fp8", "fp8-rowwise")
PEERS = ("torchtitan", "plain", "trainer")
Line = Mapping[str, Any]
Cases = Mapping[str, Line]  # the latest line of each case


class Metric(NamedTuple):
    field: str
    higher_is_better: bool
    format: Callable[[float], str]


SPEED = Metric("tokens_per_second", True, "{:,.0f} tokens/s".format)
LOSS_TIME = Metric("loss_seconds", False, lambda seconds: f"{seconds * 1e3:.1f} ms")
STALL = Metric("save_stall_seconds", False, "{:.3f} s".format)
MEMORY = Metric("peak_memory_bytes", False, lambda size: f"{size / 1e9:.1f} GB")


class Choice(NamedTuple):
    """The cases named `prefix/OPTION` race against the case `default`."""

    question: str
    prefix: str
    default: str
    label: str  # the default's name as an option
    metric: Metric = SPEED


CHOICES = (
    Choice("Attention within documents", "documents", "documents/auto", "auto"),
    Choice("Attention within a window", "window", "window/auto", "auto"),
    Choice("Causal attention", "causal", "1b/default", "auto"),
    Choice(
        "Activation checkpointing, where none is needed", "checkpointing", "1b/default", "false"
    ),
    Choice("CUDA graphs for 124M", "cuda-graphs", "124m/default", "false"),
    Choice("CUDA graphs for small micro-batches", "small-graphs", "small-graphs/false", "false"),
    Choice("The loss", "loss", "loss/pretrainer", "pretrainer", LOSS_TIME),
    Choice("The rows in a chunk of the loss", "loss-chunk", "loss/pretrainer", "auto", LOSS_TIME),
    Choice("The stall of a save", "save", "save/pinned", "pinned", STALL),
    Choice("The memory of LoRA", "lora", "lora/bf16-base", "bf16-base", MEMORY),
    Choice("Deterministic kernels", "deterministic", "1b/default", "false"),
    Choice("The micro-batch", "micro-batch", "micro-batch/auto", "auto"),
    Choice("Data workers", "workers", "124m/default", "auto"),
    Choice("FSDP, without its transfers", "fsdp", "llama-7b/pretrainer", "auto"),
)
# What a setting costs, where speed is not the reason for it: the case, and the one without it.
COSTS = {
    "Muon for 1B": ("1b/muon", "1b/default"),
    "Muon for 124M": ("124m/muon", "124m/default"),
    "Experts, beside a dense model of their active size": ("experts/pretrainer", "experts/dense"),
    "Tensor parallelism, without its transfers": ("llama-7b/tensor", "llama-7b/pretrainer"),
}
LONG_CONTEXT = "llama-7b/context"


def gradient_error(line: Line) -> float:
    return max(line.get("hidden_grad_error", 0), line.get("weight_grad_error", 0))


def _value(cases: Cases, name: str, field: str = SPEED.field) -> float | None:
    line = cases.get(name)
    return line.get(field) if line and line["status"] == "passed" else None


def _ratio(cases: Cases, name: str, other: str) -> float | None:
    speed, other_speed = _value(cases, name), _value(cases, other)
    return speed / other_speed if speed and other_speed else None


def _unsettled(cases: Cases, *names: str, detail: str = "") -> str:
    missing = next(name for name in names if _value(cases, name, "status") is None)
    status = cases[missing]["status"] if missing in cases else "not_run"
    return f"unsettled{detail} ({missing}: {status})"


def _goals(cases: Cases, model: str) -> Iterator[str]:
    bf16 = f"{model}/pretrainer"
    if mfu := _value(cases, bf16, "mfu"):
        outcome = "meets" if mfu >= MFU_GOAL else "MISSES"
        how = " without transfers" if cases[bf16].get("ranks", 1) > 1 else ""
        yield f"{model}: MFU {mfu:.1%} in bf16{how}, which {outcome} the goal of {MFU_GOAL:.0%}."
    elif bf16 in cases:
        yield f"{model}: MFU is {_unsettled(cases, bf16)}."
    for recipe in FLOAT8_RECIPES:
        name = f"{bf16}/{recipe}"
        if ratio := _ratio(cases, name, bf16):
            outcome = "meets" if ratio >= FLOAT8_GOAL else "MISSES"
            goal = f"the goal of {FLOAT8_GOAL}"
            yield f"{model}: {recipe} is {ratio:.3f}x bf16, which {outcome} {goal}."
        elif name in cases:
            yield f"{model}: {recipe} is {_unsettled(cases, name, bf16)}."


def _peer_ratios(cases: Cases, model: str) -> Iterator[str]:
    """Compare with each peer in the same precision. The Trainer counts at its fastest."""
    for precision in ("bf16", *FLOAT8_RECIPES):
        suffix = "" if precision == "bf16" else f"/{precision}"
        own, ratios = f"{model}/pretrainer{suffix}", []
        for peer in PEERS:
            name = f"{model}/{peer}{suffix}"
            measured = [_ratio(cases, own, x) for x in (name, f"{name}/whole-graph")]
            if any(measured):
                ratios.append(f"{min(filter(None, measured)):.2f}x {peer}")
            elif name in cases:
                ratios.append(_unsettled(cases, name, own, detail=f" against {peer}"))
        if ratios:
            yield f"{model}: in {precision}, Pretrainer is {', '.join(ratios)}."


def _chosen_by_auto(choice: Choice, line: Line) -> str:
    """Return what `auto` stood for, where the case has recorded that."""
    if choice.prefix == "fsdp":
        keys = ("keep_gathered", "defer_reduce")
        return ", ".join(f"{key}={line['resolved'][key]}".lower() for key in keys)
    if choice.prefix == "micro-batch":
        return str(line["resolved"]["micro_batch_size"])
    if choice.prefix in ("documents", "window", "causal"):
        return "+".join(line["attention_backends"])
    return ""


def _settle(cases: Cases, choice: Choice) -> Iterator[str]:
    options = {
        name.removeprefix(f"{choice.prefix}/"): name
        for name in cases
        if name.startswith(f"{choice.prefix}/") and name != choice.default
    }
    if not options:
        return
    metric = choice.metric
    default = _value(cases, choice.default, metric.field)
    if not default:
        yield f"{choice.question}: {_unsettled(cases, choice.default)}."
        return
    max_error = MAX_ERROR_RATIO * gradient_error(cases[choice.default])
    gains, notes = {}, []
    for option, name in options.items():
        if not (value := _value(cases, name, metric.field)):
            notes.append(f"{option} {cases[name]['status']}")
        elif gradient_error(cases[name]) > max_error:
            notes.append(f"{option} {value / default:.2f}x but inexact")
        else:
            gains[option] = value / default if metric.higher_is_better else default / value
            notes.append(f"{option} {value / default:.2f}x")
    label = choice.label
    if meaning := _chosen_by_auto(choice, cases[choice.default]):
        label += f" ({meaning})"
    best = max(gains, key=gains.__getitem__, default=None)
    if best is None:
        outcome = f"unsettled, with only the default, {label}"
    elif gains[best] >= MIN_GAIN:
        outcome = f"{best} BEATS the default, {label}"
    elif any(cases[name]["status"] not in ("passed", "skipped") for name in options.values()):
        outcome = f"the default leads so far, {label}"
    else:
        outcome = f"keep the default, {label}"
    yield f"{choice.question}: {outcome}, at {metric.format(default)}; {', '.join(notes)}."


def _costs(cases: Cases) -> Iterator[str]:
    for setting, (name, without) in COSTS.items():
        if ratio := _ratio(cases, name, without):
            yield f"{setting}: {ratio:.2f}x the throughput."
        elif name in cases:
            yield f"{setting}: {_unsettled(cases, name, without)}."
    if mfu := _value(cases, LONG_CONTEXT, "mfu"):
        line = cases[LONG_CONTEXT]
        memory = MEMORY.format(line[MEMORY.field])
        yield f"A context of {line['workload']['seq_len']:,} tokens: MFU {mfu:.1%} in {memory}."
    elif LONG_CONTEXT in cases:
        yield f"A long context: {_unsettled(cases, LONG_CONTEXT)}."


def _latest(lines: Sequence[Line]) -> Cases:
    """Return each case's last result, for the source and the card that were measured last."""
    started = [line for line in lines if "card" in line] or lines
    keys = ("source_digest", "device", "card")
    cases: dict[str, Line] = {}
    for line in started:
        name = line["case"]
        if name.endswith("/compile") or any(line.get(x) != started[-1].get(x) for x in keys):
            continue
        if name not in cases or line["status"] not in ("not_run", "stopped"):
            cases[name] = line
    return cases


def of(lines: Sequence[Line]) -> list[str]:
    """Return a heading and one sentence for each verdict, or nothing if there is none."""
    cases = _latest(lines)
    verdicts = []
    for model in (*GOAL_MODELS, "124m", "experts"):
        if model in GOAL_MODELS:
            verdicts += _goals(cases, model)
        verdicts += _peer_ratios(cases, model)
    for choice in CHOICES:
        verdicts += _settle(cases, choice)
    verdicts += _costs(cases)
    if not verdicts:
        return []
    line = next(iter(cases.values()))
    if line["device"] == "cpu":
        heading = "Verdicts of a rehearsal, which say nothing about a GPU:"
    else:
        heading = f"Verdicts on {line.get('card', 'a GPU')} (the goals are for an H100):"
    return [heading, *(f"  {verdict}" for verdict in verdicts)]
