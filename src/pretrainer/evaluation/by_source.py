"""Metrics of several validation sources: how much of each is scored, and where the figures go."""

import math
from collections.abc import Mapping
from typing import Any

PREFIX = "sources."  # of a source's metric, as in `sources.zh.loss`


def with_sources(pooled: Mapping[str, Any], by_source: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics over all sources, with each source's own if there are several."""
    return {**pooled, "sources": dict(by_source)} if len(by_source) > 1 else dict(pooled)


def split_metric(metric: str) -> tuple[str | None, str]:
    """Split `sources.NAME.METRIC` into the name and the metric. A pooled metric has no name."""
    if not metric.startswith(PREFIX):
        return None, metric
    source, _, name = metric.removeprefix(PREFIX).rpartition(".")
    return source, name


def metric_value(metrics: Mapping[str, Any], metric: str) -> float:
    """Look up a metric that is named as in `validation.metric`."""
    source, name = split_metric(metric)
    return metrics[name] if source is None else metrics["sources"][source][name]


def numbers_of(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics without tables such as `by_label`, as the logs hold them."""
    numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
    sources = metrics.get("sources", {})
    return with_sources(numbers, {name: numbers_of(scores) for name, scores in sources.items()})


def fair_strides(sizes: Mapping[str, int], budget: int, minimum: int = 0) -> dict[str, int]:
    """Return for each source the stride at which its examples fill its share of `budget` tokens.

    The shares are equal, and at least `minimum`. A source that is smaller than its share is scored
    whole, and leaves the rest to the others.
    """
    strides: dict[str, int] = {}
    remaining = float(budget)
    for name in sorted(sizes, key=sizes.__getitem__):
        share = remaining / (len(sizes) - len(strides))
        strides[name] = math.ceil(sizes[name] / max(share, minimum))
        remaining -= min(share, sizes[name])
    return strides
