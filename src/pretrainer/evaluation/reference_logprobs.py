"""What a model makes of each example before it is trained, for an objective that compares."""

from collections.abc import Sequence

from pretrainer.core.console import Progress
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.evaluation.loss import all_example_rows
from pretrainer.models.parallelize import ParallelModel
from pretrainer.objectives.base import Objective
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm


def measure_references(
    placed: ParallelModel,
    objective: Objective,
    parts: Sequence[TokenizedDataset],
    batch_size: int,
    comm: Comm = SINGLE_PROCESS,
) -> None:
    with placed.model.evaluating():
        for records in {part.fingerprint: part for part in parts}.values():
            source = objective.source(records)
            picks = [(source, index) for index in range(len(source))]
            with Progress("Scoring with the reference", 1) as progress:
                values, _ = all_example_rows(placed, objective, picks, batch_size, comm, progress)
            objective.references[records.fingerprint] = values
