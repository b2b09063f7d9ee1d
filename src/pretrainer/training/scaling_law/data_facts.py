"""Measures a ladder's data, and checks that the budgets suit it."""

import math

from pretrainer.core.console import quantity
from pretrainer.core.errors import UserError
from pretrainer.models.build import build_on_meta
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.planning.sizer import max_epochs
from pretrainer.training.scaling_law.runs import Runs, plan_anywhere, with_tokens
from pretrainer.training.scaling_law.stored import DataFacts, Source, format_flops

MIN_STEPS = 10  # for the smallest model at the smallest budget
MIN_SIZES = 3


def _sources(runs: Runs, data: PreparedData) -> tuple[Source, ...]:
    """Return each corpus that is trained on, with its share of the tokens over all stages."""
    plan = plan_anywhere(with_tokens(runs.sizes[0].set_in(runs.config), 1e9), runs.stats)
    sampler = data.batch_sampler(plan.config)
    sampler.follow(plan.timeline)
    lengths = [work.tokens for work in sampler.workloads(runs.examples.seq_len)]
    drawn = [0.0] * len(lengths)
    for phase, steps in plan.timeline.spans(plan.config.train.steps or 0):
        for index, share in enumerate(sampler.shares(phase.start)):
            drawn[index] += steps * share * lengths[index]
    total = sum(drawn)
    return tuple(
        Source(tokens=len(source) * lengths[index], share=drawn[index] / total)
        for index, source in enumerate(sampler.sources)
        if drawn[index]
    )


def describe_data(runs: Runs, data: PreparedData) -> DataFacts:
    config = runs.config.replace(train=runs.config.train.replace(batch_size=1))
    model = build_on_meta(runs.sizes[0].arch)
    uniform_loss = data.batch_sampler(config).objective.uniform_loss(model)
    return DataFacts(
        vocab_size=data.processor.vocab_size,
        tokenizer=data.processor.fingerprints,
        examples=runs.examples.count,
        work=runs.examples.work[:3],
        sources=_sources(runs, data),
        uniform_loss=uniform_loss if 0 < uniform_loss < math.inf else None,
    )


def check_budgets(budgets: list[float], runs: Runs, data: DataFacts) -> None:
    """Raise if the smallest budget is too small for any model, or the largest for the data."""
    if len(runs.sizes) < MIN_SIZES:
        raise UserError(
            f"model.heads: fewer than {MIN_SIZES} of the ladder's widths suit it and the other "
            "keys of `model`. Remove it, or make it a small power of 2."
        )
    run = runs.at(runs.sizes[0], budgets[0])
    steps = max(MIN_STEPS, runs.min_steps)
    if run.steps < steps:
        needed = format_flops(1.01 * steps * run.flops / run.steps)
        raise UserError(
            f"--ladder: {format_flops(budgets[0])} FLOPs do not last {steps} steps, even for "
            f"the smallest model. Start at {needed} or, better, 10 times that. Or lower "
            "data.seq_len, train.batch_size or tokenizer.vocab_size."
        )
    tokens = sum(source.tokens for source in data.sources)
    epochs = max_epochs(runs.config)
    most = 6 * (epochs * tokens) ** 2  # as many weights as tokens, at 6 FLOPs for each pair
    if budgets[-1] > most:
        raise UserError(
            f"--ladder: {format_flops(budgets[-1])} FLOPs are too many for the "
            f"{quantity(tokens)} tokens of data.train. A model would repeat them over {epochs} "
            f"times, or have more weights than it sees tokens. Stay well under "
            f"{format_flops(most)}, or add data."
        )
