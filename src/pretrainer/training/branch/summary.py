"""Tells the user where a run came from, and what its learning rate does from here."""

from typing import Any

from pretrainer.core.console import notice
from pretrainer.optim.lr_phases import lr_at
from pretrainer.training.run_dir.manifest import RunManifest


def parent_summary(manifest: RunManifest) -> dict[str, Any] | None:
    """Return the `parent` of a run's result."""
    return {"run": manifest.parent.run, "step": manifest.parent.step} if manifest.parent else None


def print_origin(manifest: RunManifest, step: int) -> None:
    """Name a branch's parent, and describe a learning rate that was changed at `step`."""
    if parent := manifest.parent:
        changes = ", ".join(key for key in parent.changes if key != "skip")
        detail = f"with a new {changes}" if changes else "with the same settings"
        notice(f"Branch of {parent.run} at step {parent.step}, {detail}.")
        for first, last in parent.skip:
            notice(f"  It leaves out the parent's batches of steps {first} to {last}.")
    phases, steps = manifest.lr_phases, manifest.config["train"]["steps"]
    if not phases or phases[-1].start != step:
        return
    points = [step + 1, steps]
    if step < (warm := round(phases[-1].warmup_steps)) < steps - 1:
        points.insert(1, warm + 1)
    course = ", ".join(f"{lr_at(phases, x):.3g} at step {x}" for x in dict.fromkeys(points))
    notice(f"Learning rate: it was {lr_at(phases, step):.3g} at step {step}, and will be {course}.")
