"""Scoring every example with the reference model before training, as DPO needs."""

from collections.abc import Sequence

from pretrainer.core.console import Progress
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.evaluation.loss import gather_example_outputs
from pretrainer.models.parallelize import ParallelModel
from pretrainer.objectives.base import Objective
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm


def compute_reference_outputs(
    parallel_model: ParallelModel,
    objective: Objective,
    datasets: Sequence[TokenizedDataset],
    batch_size: int,
    comm: Comm = SINGLE_PROCESS,
) -> None:
    """Fill `objective.reference_outputs` with this model's outputs for each distinct dataset."""
    with parallel_model.model.evaluating():
        distinct = {dataset.fingerprint: dataset for dataset in datasets}
        for dataset in distinct.values():
            source = objective.source(dataset)
            picks = [(source, index) for index in range(len(source))]
            with Progress("Scoring with the reference", 1) as progress:
                values, _ = gather_example_outputs(
                    parallel_model, objective, picks, batch_size, comm, progress.update
                )
            objective.reference_outputs[dataset.fingerprint] = values
