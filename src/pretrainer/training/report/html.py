"""Writes report.html, a self-contained page about a run that is safe to share.

All text from users is escaped, and paths and URLs are shortened to their last component.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml
from markupsafe import Markup

from pretrainer.core.console import byte_size, duration, parameter_count, quantity
from pretrainer.core.files import write_text
from pretrainer.core.hub import public_name
from pretrainer.training.planning.gpu_specs import datasheet_flops
from pretrainer.training.report import events, run_charts
from pretrainer.training.report.history import Curve, History
from pretrainer.training.report.labels import map_paths, metric_title, percent, suite_metrics
from pretrainer.training.report.page import cards, grid, join, note, page, section, table, tag
from pretrainer.training.run_dir.directory import RunDir
from pretrainer.training.run_dir.manifest import RunManifest


def _key_figures(
    manifest: RunManifest, result: Mapping[str, Any], history: History
) -> dict[str, str]:
    figures = {
        "Validation loss" if name == "loss" else metric_title(name): f"{value:.4g}"
        for name, value in (result["valid"] or {}).items()
        if isinstance(value, float)
    }
    figures |= {
        "Parameters": parameter_count(result),
        "Tokens": quantity(result["tokens"]),
        "Training time": duration(result["seconds"]),
        "Tokens/s": quantity(result["tokens_per_second"]),
    }
    curves = history.curves
    if curves["mfu"]:  # an older run has logged neither MFU nor peak memory
        datasheet = datasheet_flops(manifest.device_name, manifest.config["train"]["precision"])
        name = "MFU" if datasheet else "MFU, of measured peak"
        figures[name] = percent(statistics.median(y for _, y in curves["mfu"]))
        figures["Peak memory"] = byte_size(max(y for _, y in curves["peak_memory_bytes"]))
    counts = {f"Records {reason}": result[reason] for reason in ("skipped", "truncated")}
    counts["Steps skipped"] = len(history.skipped)
    return figures | {name: f"{count:,}" for name, count in counts.items() if count}


def _changes(kind: str, rows: Sequence[tuple[str, str, Curve]], start: int) -> Markup:
    """Tabulate how curves have changed since the step `start`. A row is (name, metric, curve)."""
    lines = []
    for name, metric, curve in rows:
        if since := [point for point in curve if point[0] >= start]:
            (first, before), (last, after) = since[0], since[-1]
            change = f"{after / before - 1:+.1%}" if before > 0 and first < last else "-"
            values = [f"{before:.4f}", f"{after:.4f}", change]
            lines.append([name, metric, f"{first:,} to {last:,}", *values])
    header = [kind, "Metric", "Steps", "Before", "After", "Change"]
    return table(header, lines, text=2) if lines else Markup()


def _source_table(history: History, start: int) -> Markup:
    rows = []
    for source, scores in history.last_validation.get("sources", {}).items():
        name = run_charts.source_metric(scores)
        curve = history.validation_curve("sources", source, name)
        rows.append((source, metric_title(name).lower(), curve))
    changes = _changes("Source", rows, start)
    if changes and history.last_validation not in history.validations.values():
        changes += note("These are measured on the subset that every validation scores.")
    return changes


def _suite_table(history: History, start: int) -> Markup:
    rows = [
        (suite, metric, history.suite_curve(suite, metric))
        for suite, scores in history.last_suites.items()
        for metric in suite_metrics(scores)
    ]
    return _changes("Task", rows, start)


def _data_table(data: Mapping[str, Any]) -> Markup:
    header = ["Corpus", "Use", "Records", "Size", "Tokens", "Bytes per token", "Unknown"]
    rows = []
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
    return table([*header, "Skipped on reading"], rows)


def _images(urls: Mapping[str, str]) -> Markup:
    figures = [tag("span", tag("img", src=url, alt=""), name) for name, url in urls.items()]
    return tag("span", *figures, class_="pictures") if figures else Markup()


def _samples(samples: Sequence[Mapping[str, Any]]) -> Iterator[Markup]:
    if any(sample["prompt"] for sample in samples):
        yield note("The model is given the bold text.")
    for sample in samples:
        parts = [
            _images(sample.get("pictures", {})),
            tag("span", sample["prompt"].lstrip(), class_="prompt"),
            sample["continuation"],
        ]
        if sample["expected"]:
            parts += ["\n", tag("span", f"Expected: {sample['expected']}", class_="soft")]
        yield tag("p", join(parts), class_="sample")


def write_report(
    run_dir: RunDir,
    manifest: RunManifest,
    result: Mapping[str, Any],
    data: Mapping[str, Any],
    samples: Sequence[Mapping[str, Any]],
) -> None:
    history = History.read(run_dir.metrics)
    boundaries = list(events.boundaries(manifest))
    marks = [*boundaries, *events.skip_marks(history)]
    start = manifest.parent.step if manifest.parent else 0
    status = (
        f"{'Finished' if result['finished'] else 'Stopped'} at step {result['step']:,} of "
        f"{result['steps']:,} · {manifest.config['objective']['name']} · "
        f"{manifest.architecture.summary} · {manifest.config['train']['precision']} on "
        f"{manifest.device}"
    )
    config = yaml.safe_dump(map_paths(manifest.config), sort_keys=False, allow_unicode=True)
    html = page(
        "train",
        run_dir.path.absolute().name,
        status,
        events.lineage(manifest),
        cards(_key_figures(manifest, result, history)),
        section("Curves", grid(run_charts.metric_charts(history, marks))),
        section(
            "Validation by source",
            grid(run_charts.source_charts(history, boundaries)),
            _source_table(history, start),
        ),
        section(
            "Tasks",
            grid(run_charts.suite_charts(history, boundaries)),
            _suite_table(history, start),
        ),
        section("Stages", events.stage_table(manifest)),
        section("Samples", *_samples(samples)),
        section("Experts", grid(run_charts.expert_charts(history, marks), small=True)),
        section("Optimizer and speed", grid(run_charts.health_charts(history, marks), small=True)),
        section("Skipped steps", events.skip_table(history)),
        section("Data", _data_table(data)),
        tag("details", tag("summary", "Config"), tag("pre", config)),
    )
    write_text(run_dir.path / "report.html", html)
