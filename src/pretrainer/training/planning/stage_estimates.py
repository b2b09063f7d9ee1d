"""What `pretrainer plan` estimates for each stage of a run."""

import math
from typing import Any

from pretrainer.core.secrets import without_url_secrets
from pretrainer.data.sampling.timeline import Phase
from pretrainer.training.planning.data_stats import saved_corpora
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.planning.step_time import step_seconds


def _step_seconds(run: ResolvedRun, phase: Phase, gpus_per_node: int) -> float:
    scale = phase.example_tokens / run.examples.work.tokens
    step = run.step._replace(
        micro_batch_size=run.micro_batch_size_at(phase.start),
        length=run.step.length * scale,
        micro_batches=run.max_micro_batches(phase.start),
    )
    work = run.examples.work
    work = work._replace(
        tokens=phase.example_tokens, decoded=scale * work.decoded, scored=scale * work.scored
    )
    return step_seconds(run.footprint, step, run.hardware, work, phase.batch_size, gpus_per_node)


def run_seconds(run: ResolvedRun, gpus_per_node: int) -> float:
    """Estimate the time of all steps."""
    spans = run.timeline.spans(run.steps)
    return math.fsum(steps * _step_seconds(run, phase, gpus_per_node) for phase, steps in spans)


def _source_sizes(run: ResolvedRun) -> list[int | None]:
    """Return the tokens of each entry of `data.train`. Only a saved corpus tells them."""
    saved = iter(saved_corpora(run.config))
    folders = [None if x.weight == 0 else next(saved, None) for x in run.config.data.train or ()]
    return [sum(part.tokens for part in x.manifest.train) if x else None for x in folders]


def describe_stages(run: ResolvedRun) -> list[dict[str, Any]] | None:
    """Return each stage's steps and tokens, and the sources' part in them if that is known."""
    if not run.config.stages:
        return None
    entries, sizes = run.config.data.train or (), _source_sizes(run)
    rows = []
    for stage, (phase, steps) in zip(run.config.stages, run.timeline.spans(run.steps), strict=True):
        tokens = steps * phase.step_tokens
        weights: Any = stage.weights or [x.weight for x in entries if x.weight is not None] or sizes
        sources = []
        if len(weights) == len(entries) and None not in weights:
            for entry, weight, size in zip(entries, weights, sizes, strict=True):
                drawn = tokens * weight / sum(weights)
                epochs = drawn / size if size else None
                sources.append({"path": entry.path, "tokens": round(drawn), "epochs": epochs})
        rows.append(
            {
                "first_step": phase.start,
                "steps": steps,
                "batch_size": phase.batch_size,
                "micro_batch_size": run.micro_batch_size_at(phase.start),
                "seq_len": phase.seq_len,
                "tokens": round(tokens),
                "sources": [without_url_secrets(source) for source in sources],
            }
        )
    return rows
