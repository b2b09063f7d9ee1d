"""Writes report.html, a self-contained page about a run that is safe to share.

All text from users is escaped, and paths and URLs are shortened to their last component.
"""

import os
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import yaml
from markupsafe import Markup

from pretrainer.core.console import byte_size, duration, escape_controls, quantity
from pretrainer.core.files import user_path, write_text
from pretrainer.core.hub import is_hub_name, public_name
from pretrainer.core.storage import is_remote
from pretrainer.training.callbacks.loggers import read_metrics
from pretrainer.training.planning.gpu_specs import datasheet_flops
from pretrainer.training.report.axes import Axis
from pretrainer.training.report.charts import Points, Series, chart
from pretrainer.training.report.page import grid, page, section, tag
from pretrainer.training.run_dir.directory import RunDir
from pretrainer.training.run_dir.manifest import RunManifest

MAX_POINTS = 300
PATH_KEYS = ("out", "path", "merges", "answers", "exclude", "template")
# The validation metrics that get a chart, besides loss and accuracy.
CHARTED_METRICS = ("f1", "spearman", "mrr", "exact_match", "bleu", "wer")


def _escape(value: object) -> str:
    return escape(escape_controls(str(value)))


def _without_paths(value: Any, key: str = "") -> Any:
    """Shorten every path in a config, also under the keys of a user's own objective."""
    if isinstance(value, Mapping):
        return {name: _without_paths(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_paths(inner, key) for inner in value]
    if not isinstance(value, str) or not re.search(r"[/\\].|.[/\\]", value):
        return value
    if "@" in value and is_hub_name(value):
        return value
    is_path = key in PATH_KEYS or is_remote(value) or os.path.exists(user_path(value))
    return public_name(value) if is_path else value


def _curves(path: Path, steps: int) -> dict[str, Points]:
    """Read each metric's curve, averaging neighbouring steps to keep the page's size bounded."""
    steps_per_point = steps // MAX_POINTS + 1
    sums: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0, 0, 0]))
    tokens = seconds = 0
    for line in read_metrics(path):
        if "loss" in line:
            if line["seconds"] > seconds:
                line["speed"] = (line["tokens"] - tokens) / (line["seconds"] - seconds)
            tokens, seconds = line["tokens"], line["seconds"]
        for name, value in line.items():
            if isinstance(value, int | float):
                cell = sums[name][line["step"] // steps_per_point]
                cell[:] = cell[0] + line["step"], cell[1] + value, cell[2] + 1
    curves = {name: [(x / n, y / n) for x, y, n in cells.values()] for name, cells in sums.items()}
    return defaultdict(list, curves)


def _title(metric: str) -> str:
    first, _, rest = metric.partition("_")
    if first in ("loss", "acc"):
        return {"loss": "Loss", "acc": "Accuracy"}[first] + (f" ({rest})" if rest else "")
    return metric.replace("_", " ").capitalize()


def line_chart(
    title: str, series: Mapping[str, Points], label: Any = "{:.3g}".format, from_zero: bool = False
) -> Markup:
    lines = [Series(name, points) for name, points in series.items()]
    steps = Axis("step", "{:,.0f}".format, from_zero=True, whole_numbers=True)
    return chart(title, lines, steps, Axis(label=label, from_zero=from_zero))


def _metric_charts(curves: Mapping[str, Points]) -> str:
    names = ["loss", *(name for name in curves if name.startswith(("loss_", "acc")))]
    validated = (name.removeprefix("valid_") for name in curves if name.startswith("valid_"))
    names += [name for name in validated if name in CHARTED_METRICS]
    return "".join(
        line_chart(_title(x), {"training": curves[x], "validation": curves[f"valid_{x}"]})
        for x in names
    )


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _health_charts(curves: Mapping[str, Points]) -> str:
    chart = partial(line_chart, from_zero=True)
    return (
        chart("Tokens per second", {"": curves["speed"]}, quantity)
        + chart("MFU", {"": curves["mfu"]}, _percent)
        + chart("Peak memory", {"": curves["peak_memory_bytes"]}, byte_size)
        + chart("Seconds waiting for data, per step", {"": curves["data_wait_seconds"]})
        + chart("Learning rate", {"": curves["lr"]})
        + chart("Gradient norm", {"": curves["grad_norm"]})
    )


def _key_figures(
    manifest: RunManifest, result: Mapping[str, Any], curves: Mapping[str, Points]
) -> str:
    figures = {
        "Validation loss" if name == "loss" else _title(name): f"{value:.4g}"
        for name, value in (result["valid"] or {}).items()
        if isinstance(value, float)
    }
    figures |= {
        "Parameters": quantity(result["parameters"]),
        "Tokens": quantity(result["tokens"]),
        "Training time": duration(result["seconds"]),
        "Tokens/s": quantity(result["tokens_per_second"]),
    }
    if curves["mfu"]:  # an older run has logged neither MFU nor peak memory
        datasheet = datasheet_flops(manifest.device_name, manifest.config["train"]["precision"])
        name = "MFU" if datasheet else "MFU, of measured peak"
        figures[name] = _percent(statistics.median(y for _, y in curves["mfu"]))
        figures["Peak memory"] = byte_size(max(y for _, y in curves["peak_memory_bytes"]))
    figures |= {
        f"Records {reason}": f"{result[reason]:,}"
        for reason in ("skipped", "truncated")
        if result[reason]
    }
    return "".join(f"<div><dt>{_escape(k)}</dt><dd>{v}</dd></div>" for k, v in figures.items())


def _data_table(data: Mapping[str, Any]) -> str:
    rows = [
        [
            "Corpus",
            "Use",
            "Records",
            "Size",
            "Tokens",
            "Bytes per token",
            "Unknown",
            "Skipped on reading",
        ]
    ]
    for split in ("train", "valid"):
        for corpus in data[split]:
            reasons = ", ".join(f"{n:,} {why}" for why, n in corpus["skipped_reasons"].items())
            rows.append(
                [
                    public_name(corpus["path"]),
                    *(split, f"{corpus['records']:,}", byte_size(corpus["bytes"])),
                    *(f"{corpus['tokens']:,}", f"{corpus['bytes_per_token']:.2f}"),
                    *(f"{corpus['unknown_rate']:.2%}", reasons or "0"),
                ]
            )
    tags = ["th"] + ["td"] * (len(rows) - 1)
    return "".join(
        "<tr>" + "".join(f"<{tag}>{_escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(tags, rows, strict=True)
    )


def _images(urls: Mapping[str, str]) -> str:
    figures = "".join(
        f'<span><img src="{_escape(url)}" alt="">{_escape(name)}</span>'
        for name, url in urls.items()
    )
    return f'<span class="pictures">{figures}</span>' if figures else ""


def _samples(samples: Sequence[Mapping[str, Any]]) -> str:
    if not samples:
        return ""
    html = "<h2>Samples</h2>"
    if any(sample["prompt"] for sample in samples):
        html += '<p class="soft">The model is given the bold text.</p>'
    for sample in samples:
        html += f'<p class="sample">{_images(sample.get("pictures", {}))}'
        html += f'<span class="prompt">{_escape(sample["prompt"].lstrip())}</span>'
        html += _escape(sample["continuation"])
        if sample["expected"]:
            html += f'\n<span class="soft">Expected: {_escape(sample["expected"])}</span>'
        html += "</p>"
    return html


def write_report(
    run_dir: RunDir,
    manifest: RunManifest,
    result: Mapping[str, Any],
    data: Mapping[str, Any],
    samples: Sequence[Mapping[str, Any]],
) -> None:
    arch = manifest.architecture
    curves = _curves(run_dir.metrics, result["step"])
    status = (
        f"{'Finished' if result['finished'] else 'Stopped'} at step {result['step']:,} of "
        f"{result['steps']:,} · {manifest.config['objective']['name']} · {arch.summary} · "
        f"{manifest.config['train']['precision']} on {manifest.device}"
    )
    config = yaml.safe_dump(_without_paths(manifest.config), sort_keys=False, allow_unicode=True)
    html = page(
        "train",
        run_dir.path.absolute().name,
        status,
        tag("dl", Markup(_key_figures(manifest, result, curves))),
        section("Curves", grid([Markup(_metric_charts(curves))])),
        Markup(_samples(samples)),
        section("Speed and optimizer", grid([Markup(_health_charts(curves))], small=True)),
        section("Data", tag("div", tag("table", Markup(_data_table(data))), class_="wide")),
        tag("details", tag("summary", "Config"), tag("pre", config)),
    )
    write_text(run_dir.path / "report.html", html)
