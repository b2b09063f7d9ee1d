"""Draws the charts of one run's report."""

from collections.abc import Iterator, Sequence

from markupsafe import Markup

from pretrainer.core.console import byte_size, quantity
from pretrainer.training.report.axes import Axis
from pretrainer.training.report.charts import Mark, Series, chart
from pretrainer.training.report.history import History, Line, score
from pretrainer.training.report.labels import STEPS, metric_title, percent, suite_metrics

# The validation metrics that get a chart, besides loss and accuracy.
CHARTED_METRICS = ("f1", "spearman", "mrr", "ndcg_at_10", "exact_match", "bleu", "wer")
VALIDATION_STYLE = 1


def metric_charts(history: History, marks: Sequence[Mark]) -> Iterator[Markup]:
    """Draw each metric in training and in validation."""
    validated = history.last_validation
    names = ["loss", *(x for x in history.curves if x.startswith(("loss_", "acc")))]
    names += [name for name in validated if name in CHARTED_METRICS]
    for name in names:
        series = [
            Series("training", history.curves[name]),
            Series("validation", history.validation_curve(name), VALIDATION_STYLE),
        ]
        if name == "loss":  # under `distill`, this is the training loss that validation measures
            series.append(Series("training cross-entropy", history.curves["cross_entropy"]))
        yield chart(metric_title(name), series, STEPS, marks=marks)


def source_metric(scores: Line) -> str:
    """Return the metric to show for one source. Bits per byte do not depend on the tokenizer."""
    return next((x for x in ("bits_per_byte", *CHARTED_METRICS) if x in scores), "loss")


def source_charts(history: History, marks: Sequence[Mark]) -> Iterator[Markup]:
    """Draw each source on its own scale, on which a little forgetting is visible."""
    for source, scores in history.last_validation.get("sources", {}).items():
        name = source_metric(scores)
        series = Series("", history.validation_curve("sources", source, name), VALIDATION_STYLE)
        yield chart(f"{source}: {metric_title(name).lower()}", [series], STEPS, marks=marks)


def suite_charts(history: History, marks: Sequence[Mark]) -> Iterator[Markup]:
    for suite, scores in history.last_suites.items():
        series = [Series(x, history.suite_curve(suite, x)) for x in suite_metrics(scores)]
        # A perplexity on the same axis would flatten the accuracies.
        shares = [one for one in series if all(0 <= y <= 1 for _, y in one.points)]
        others = [one for one in series if one not in shares]
        if shares and (chance := score(scores, "chance")) is not None:
            ends = [(step, chance) for step in (0, history.last["step"])]
            shares.append(Series("chance", ends, style=3, markers=False, dashed=True))
        for together in (shares, *([one] for one in others)):
            yield chart(suite, together, STEPS, marks=marks)


def expert_charts(history: History, marks: Sequence[Mark]) -> Iterator[Markup]:
    """Draw how evenly a mixture of experts routes its tokens. A dense model has no such curves."""
    curves = history.curves
    yield chart("Load-balancing loss", [Series("", curves["aux_loss"])], STEPS, marks=marks)
    loads = [
        Series("busiest expert", curves["expert_load_max"]),
        Series("least used expert", curves["expert_load_min"], style=2),
    ]
    yield chart("Expert load over the mean", loads, STEPS, Axis(from_zero=True), marks)
    yield chart("Router z-loss", [Series("", curves["router_z_loss"])], STEPS, marks=marks)


def health_charts(history: History, marks: Sequence[Mark]) -> Iterator[Markup]:
    for name, title, label in (
        ("lr", "Learning rate", "{:.3g}".format),
        ("grad_norm", "Gradient norm", "{:.3g}".format),
        ("tokens_per_second", "Tokens per second", quantity),
        ("mfu", "MFU", percent),
        ("peak_memory_bytes", "Peak memory", byte_size),
        ("data_wait_seconds", "Seconds waiting for data, per step", "{:.3g}".format),
    ):
        series = [Series("", history.curves[name])]
        yield chart(title, series, STEPS, Axis(label=label, from_zero=True), marks)
