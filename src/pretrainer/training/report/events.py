"""What happened in the course of a run: its stages, its branch points and its skipped steps."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from markupsafe import Markup

from pretrainer.core.console import pluralize
from pretrainer.core.hub import public_name
from pretrainer.training.report.charts import Mark
from pretrainer.training.report.history import History, Line, is_number, thinned
from pretrainer.training.report.labels import percent
from pretrainer.training.report.page import note, table
from pretrainer.training.run_dir.manifest import RunManifest

MAX_SKIP_MARKS, MAX_SKIPS_LISTED = 40, 50
_SKIP_REASONS = {
    "loss_spike": "a spike in the loss",
    "grad_norm_spike": "a spike in the gradient norm",
    "not_finite": "not finite",
    "overflow": "an overflow in fp16",
}


def _skip_reason(line: Line) -> str:
    return _SKIP_REASONS.get(line.get("skip_reason", ""), "not finite")


def _logged_value(line: Line, name: str) -> str:
    return f"{line[name]:.4g}" if is_number(line.get(name)) else "not finite"


def boundaries(manifest: RunManifest) -> Iterator[Mark]:
    """Yield a mark at the last step before each new stage, and at each branch point."""
    branch_steps = {ancestor.step for ancestor in manifest.ancestors}
    for before, phase in pairwise(manifest.timeline.phases if manifest.timeline else ()):
        is_new = phase.replace(start=before.start) != before
        if is_new and phase.start - 1 not in branch_steps:
            # A branch with stages of its own does not number those of its parent.
            name = "stage" if phase.stage is None else f"stages[{phase.stage}]"
            yield Mark(phase.start - 1, f"{name} begins with step {phase.start:,}", name)
    for ancestor in manifest.ancestors:
        text = f"branched from {public_name(ancestor.run)} at step {ancestor.step:,}"
        yield Mark(ancestor.step, text, "branch")


def format_ranges(ranges: Iterable[Sequence[int]]) -> str:
    return ", ".join(f"{first}-{last}" for first, last in ranges)


def lineage(manifest: RunManifest) -> Markup:
    """Say which run this one is a branch of, and what it has changed."""
    if not (parent := manifest.parent):
        return Markup()
    text = f"A branch of {public_name(parent.run)} at step {parent.step:,}."
    if keys := [key for key in parent.changes if key != "skip"]:
        text += f" It changes {', '.join(keys)}."
    if parent.skip:
        text += f" It leaves out the batches of steps {format_ranges(parent.skip)}."
    return note(text)


def _mixture(corpora: Sequence[Line], stage: Line) -> str:
    weights = stage["weights"] or [corpus.get("weight") for corpus in corpora]
    if None in weights:
        return "by size" if len(corpora) > 1 else public_name(corpora[0]["path"])
    names = [corpus.get("name") or public_name(corpus["path"]) for corpus in corpora]
    pairs = zip(names, weights, strict=True)
    return ", ".join(f"{name} {percent(weight / sum(weights))}" for name, weight in pairs)


def stage_table(manifest: RunManifest) -> Markup:
    """Tabulate the stages. A branch's config does not describe those that its parent finished."""
    config, rows = manifest.config, []
    if not (manifest.timeline and config.get("stages")):
        return Markup()
    branch_step = manifest.parent.step if manifest.parent else 0
    for phase, steps in manifest.timeline.spans(config["train"]["steps"]):
        last = phase.start + steps - 1
        if phase.stage is not None and last > branch_step:
            mixture = _mixture(config["data"]["train"], config["stages"][phase.stage])
            sizes = [f"{phase.start:,} to {last:,}", f"{phase.batch_size:,}", f"{phase.seq_len:,}"]
            rows.append([f"stages[{phase.stage}]", mixture, *sizes])
    return table(["Stage", "Mixture", "Steps", "Batch size", "Sequence length"], rows, text=2)


def skip_marks(history: History) -> Iterator[Mark]:
    for line in thinned(history.skipped, MAX_SKIP_MARKS):
        text = f"step {line['step']:,} was skipped: {_skip_reason(line)}"
        yield Mark(line["step"], f"{text} (loss {_logged_value(line, 'loss')})")


def skip_table(history: History) -> Markup:
    if not history.skipped:
        return Markup()
    rows = [
        [
            f"{line['step']:,}",
            _skip_reason(line),
            *(_logged_value(line, name) for name in ("loss", "grad_norm")),
        ]
        for line in history.skipped[:MAX_SKIPS_LISTED]
    ]
    text = "These steps changed no weight. The charts mark them with ×, and leave out their values."
    if more := len(history.skipped) - len(rows):
        text += f" metrics.jsonl lists {pluralize(more, 'further step')}."
    return note(text) + table(["Step", "Reason", "Loss", "Gradient norm"], rows, text=2)
