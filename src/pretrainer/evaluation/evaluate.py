"""`pretrainer eval`: scoring a saved model on files, with an objective."""

from collections.abc import Mapping
from typing import Any

from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.data.config import DataConfig
from pretrainer.data.preprocess.prepare import prepare_corpus
from pretrainer.data.saved.base import TokenCorpus
from pretrainer.data.saved.sources import locate_corpora
from pretrainer.evaluation.load_objective import SavedObjective
from pretrainer.evaluation.source_names import source_names
from pretrainer.model_io.load.pretrained import PretrainedSource, find_base_model, find_model
from pretrainer.objectives.common.data_checks import check_datasets, require_examples


def _load_reference(source: PretrainedSource, named: str | None, device: Any) -> Any:
    """Load the reference model: the `named` one, or else the one that the run started from."""
    from pretrainer.model_io.load.weights import load_weights
    from pretrainer.models.build import build_initialized

    training = source.training
    if named is None and "settings" in training and training["base"] is None:
        return build_initialized(source.arch, training["settings"]["train.seed"], device)
    if named is None and (named := find_base_model(source)) is None:
        raise UserError(
            f"--reference: this objective compares {source.name} with the model that it was tuned "
            "from. Name that model."
        )
    reference_model = find_model(named, trust_remote_code=source.trusted)
    vocabulary = source.require_tokenizer().vocabulary
    if not reference_model.require_tokenizer().vocabulary.items() <= vocabulary.items():
        raise UserError(f"--reference: {named} has another vocabulary. Name the right model.")
    return load_weights(reference_model, device, source.arch.vocab_size)


def evaluate_model(
    source: PretrainedSource,
    data: DataConfig,
    overrides: Mapping[str, Any],
    device: str,
    reference: str | None,
) -> dict[str, Any]:
    """Return the objective's metrics on `data.valid`. `overrides` holds `objective.*` keys."""
    saved_objective = SavedObjective(source, data, overrides)
    objective = saved_objective.objective
    if reference and not objective.requirements.has_reference:
        raise UserError(
            f"--reference: {saved_objective.name} compares with no other model. Remove it."
        )
    corpora = locate_corpora(data.corpora("valid"), "--data", objective.layout)
    prepared = [
        files.open(objective.processor, objective.layout)
        if isinstance(files, TokenCorpus)
        else prepare_corpus(files, objective.processor, objective.layout, device=device)
        for files in corpora
    ]
    for corpus in prepared:
        corpus.print_summary()
        require_examples(objective.validation_source(corpus.main), corpus.main, objective.seq_len)
    datasets = [corpus.main for corpus in prepared]
    check_datasets(objective, datasets)
    batch_size = saved_objective.batch_size(datasets[0], device)

    from pretrainer.evaluation.loss import evaluate_objective
    from pretrainer.evaluation.reference_logprobs import compute_reference_outputs
    from pretrainer.evaluation.wer import with_error_rates
    from pretrainer.models.parallelize import ParallelModel
    from pretrainer.parallel.device import pick_device
    from pretrainer.parallel.mesh import Mesh

    if objective.requirements.has_reference:
        mesh = Mesh(pick_device(device, "device"))
        reference_model = ParallelModel(_load_reference(source, reference, mesh.device), mesh)
        compute_reference_outputs(reference_model, objective, datasets, batch_size)
        del reference_model
    parallel_model = saved_objective.load_model(device)
    by_name = dict(zip(source_names(corpora), datasets, strict=True))
    with Progress("Scoring", 1) as progress:
        metrics = evaluate_objective(parallel_model, objective, by_name, batch_size, None, progress)
    return with_error_rates(metrics, parallel_model.model, objective, by_name)
