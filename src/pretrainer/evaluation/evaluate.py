"""Scoring a stored model on files."""

from collections.abc import Mapping
from typing import Any

from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.data.config import DataConfig
from pretrainer.data.discovery.locate import locate
from pretrainer.data.preprocess.prepare import prepare_corpus
from pretrainer.evaluation.load_objective import SavedObjective
from pretrainer.model_io.load.pretrained import PretrainedSource, find_model, starting_point
from pretrainer.objectives.common.data_checks import require_examples, review_records


def _reference(saved: PretrainedSource, named: str | None, device: Any) -> Any:
    """Return the model that `saved` is compared with: the one that its run began from."""
    from pretrainer.model_io.load.weights import load_weights
    from pretrainer.models.build import build_initialized

    training = saved.training
    if named is None and "settings" in training and training["base"] is None:
        return build_initialized(saved.arch, training["settings"]["train.seed"], device)
    if named is None and (named := starting_point(saved)) is None:
        raise UserError(
            f"--reference: this objective compares {saved.name} with the model that it was tuned "
            "from. Name that model."
        )
    other = find_model(named, trust_remote_code=saved.trusted)
    if (
        not other.require_tokenizer().vocabulary.items()
        <= saved.require_tokenizer().vocabulary.items()
    ):
        raise UserError(f"--reference: {named} has another vocabulary. Name the right model.")
    return load_weights(other, device, saved.arch.vocab_size)


def evaluate_model(
    saved: PretrainedSource,
    data: DataConfig,
    given: Mapping[str, Any],
    device: str,
    reference: str | None,
) -> dict[str, Any]:
    """`given` holds keys of the section `objective`."""
    fitted = SavedObjective(saved, data, given)
    objective, tokenizer = fitted.objective, fitted.objective.tokenizer
    if reference and not objective.has_reference:
        raise UserError(f"--reference: {fitted.name} compares with no other model. Remove it.")
    corpora = [locate(corpus, "--data", objective.layout) for corpus in data.corpora("valid")]
    prepared = [prepare_corpus(x, tokenizer, objective.layout, device=device) for x in corpora]
    for part in prepared:
        part.announce()
        require_examples(objective.validation_source(part.main), part.main, objective.seq_len)
    review_records(objective, records := [part.main for part in prepared])
    batch_size = fitted.batch_size(records[0], device)

    from pretrainer.evaluation.loss import score
    from pretrainer.evaluation.reference_logprobs import measure_references
    from pretrainer.evaluation.wer import lacking_error_rates
    from pretrainer.models.parallelize import ParallelModel
    from pretrainer.parallel.device import pick_device
    from pretrainer.parallel.mesh import Mesh

    if objective.has_reference:
        grid = Mesh(pick_device(device, "device"))
        other = ParallelModel(_reference(saved, reference, grid.device), grid)
        measure_references(other, objective, records, batch_size)
        del other
    placed = fitted.placed(device)
    with Progress("Scoring", 1) as progress:
        metrics = score(placed, objective, records, batch_size, None, progress)
    return metrics | lacking_error_rates(metrics, placed.model, objective, records)
