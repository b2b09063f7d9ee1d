"""What happened in the course of a run: its stages, its branch points and its skipped steps."""

from collections.abc import Iterator

from pretrainer.core.hub import public_name
from pretrainer.training.report.charts import Mark
from pretrainer.training.report.history import History, Line, is_number, thinned
from pretrainer.training.run_dir.manifest import RunManifest

MAX_SKIP_MARKS = 40
_SKIP_REASONS = {
    "loss_spike": "a spike in the loss",
    "grad_norm_spike": "a spike in the gradient norm",
    "not_finite": "not finite",
    "overflow": "an overflow in fp16",
}


def skip_reason(line: Line) -> str:
    return _SKIP_REASONS.get(line.get("skip_reason", ""), "not finite")


def logged_value(line: Line, name: str) -> str:
    return f"{line[name]:.4g}" if is_number(line.get(name)) else "not finite"


def boundaries(manifest: RunManifest) -> Iterator[Mark]:
    """Yield a mark at the last step before each new stage, and at each branch point."""
    branch_steps = {ancestor.step for ancestor in getattr(manifest, "ancestors", ())}
    for phase in manifest.timeline.phases[1:] if getattr(manifest, "timeline", None) else ():
        if phase.stage is not None and phase.start - 1 not in branch_steps:
            name = f"stage {phase.stage + 1}"
            yield Mark(phase.start - 1, f"{name} begins with step {phase.start:,}", name)
    for ancestor in getattr(manifest, "ancestors", ()):
        note = f"branched from {public_name(ancestor.run)} at step {ancestor.step:,}"
        yield Mark(ancestor.step, note, "branch")


def skip_marks(history: History) -> Iterator[Mark]:
    for line in thinned(history.skipped, MAX_SKIP_MARKS):
        note = f"step {line['step']:,} was skipped: {skip_reason(line)}"
        yield Mark(line["step"], f"{note} (loss {logged_value(line, 'loss')})")
