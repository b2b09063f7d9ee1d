"""Scoring a stored model on files."""

from collections.abc import Mapping
from typing import Any

from pretrainer.core.config import chosen
from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.data.config import MEDIA, DataConfig
from pretrainer.data.locate import locate
from pretrainer.data.prepare import prepare_corpus
from pretrainer.hf.families import HF_FAMILIES
from pretrainer.hf.locate import Saved, find_model, starting_point
from pretrainer.models.context import review_length
from pretrainer.models.fit import require_fit, require_reads
from pretrainer.objectives.batches import workload
from pretrainer.objectives.config import OBJECTIVES, ObjectiveConfig
from pretrainer.objectives.sources import require_examples, require_one_side, review_records

BATCH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 16384}


def _objective(saved: Saved, given: Mapping[str, Any]) -> ObjectiveConfig:
    """Return what the model was trained on, or else its kind's usual objective, unless `given`."""
    shape, own = saved.shape, saved.training.get("objective")
    if not own:
        family = HF_FAMILIES.get(shape.family)
        usual = "mt" if shape.decoder_layers else "mlm" if "mlm" in shape.targets else "lm"
        own = {"name": family.objective if family else usual}
        if "cls" in shape.targets:
            own = {"name": "vit" if shape.patches else "cls"}
    same = given.get("name", own["name"]) == own["name"]
    config = ObjectiveConfig.parse({**own, **given} if same else given, "objective.")
    kind = OBJECTIVES[config.name]
    require_reads(shape.reads, kind.reads, config.name, saved.name)
    if missing := [head for head in kind.heads if head not in shape.targets]:
        raise UserError(
            f"objective: {config.name} needs the {missing[0]} head, and {saved.name} has "
            f"{' and '.join(shape.targets) or 'none'}. Name an objective that it was trained on."
        )
    return config


def _reference(saved: Saved, named: str | None, device: Any) -> Any:
    """Return the model that `saved` is compared with: the one that its run began from."""
    from pretrainer.hf.load import load_weights
    from pretrainer.models.build import initialized

    training = saved.training
    if named is None and "settings" in training and training["base"] is None:
        return initialized(saved.shape, training["settings"]["train.seed"], device)
    if named is None and (named := starting_point(saved)) is None:
        raise UserError(
            f"--reference: this objective compares {saved.name} with the model that it was tuned "
            "from. Name that model."
        )
    other = find_model(named, trust_remote_code=saved.trusted)
    if not other.own_tokenizer().vocabulary.items() <= saved.own_tokenizer().vocabulary.items():
        raise UserError(f"--reference: {named} has another vocabulary. Name the right model.")
    return load_weights(other, device, saved.shape.vocab_size)


def evaluate_model(
    saved: Saved,
    data: DataConfig,
    given: Mapping[str, Any],
    device: str,
    reference: str | None,
) -> dict[str, Any]:
    """`given` holds keys of the section `objective`."""
    name, shape, seq_len = saved.name, saved.shape, chosen(data.seq_len, saved.seq_len)
    review_length(shape, seq_len, name, "Lower --seq-len.")
    config = _objective(saved, given)
    kind, tokenizer = OBJECTIVES[config.name], saved.own_tokenizer()
    if kind.reads != "images":
        tokenizer.require(kind.special_tokens, config.name)
    if kind.coded and not tokenizer.codebook:
        raise UserError(f"{name} has no image tokenizer, so {config.name} has no codes to score.")
    if tokenizer.codebook and not kind.coded:  # which would be computed for nothing
        tokenizer = tokenizer.with_medium(tokenizer.medium)
    corpora = [locate(corpus, "--data", kind.layout) for corpus in data.corpora("valid")]
    require_one_side(kind, tokenizer, config.name, name)
    if reference and not kind.has_reference:
        raise UserError(f"--reference: {config.name} compares with no other model. Remove it.")
    if (tokenizer := kind.fitted(config.options(), tokenizer)).size > shape.vocab_size:
        raise UserError(f"objective.template: {name} lacks its special tokens. Name another.")
    prepared = [
        prepare_corpus(part, tokenizer, kind.layout, split=False, device=device) for part in corpora
    ]
    for part in prepared:
        part.announce()
    options, records = config.options(), [part.main for part in prepared]
    if "labels" in type(options).model_fields:
        options = options.replace(labels=shape.labels)
    objective = kind(options, tokenizer, seq_len, data, shape.dual)
    needs = objective.needs(config.name)
    longest = shape.max_positions if "learned" in shape.positions else needs.positions
    shape = shape.replace(targets=kind.heads, max_positions=longest)
    require_fit(shape, needs, name)
    for held_out in records:
        require_examples(objective.held_out_source(held_out), held_out, seq_len)
    review_records(objective, records)

    from pretrainer.evaluation.reference import measure_references
    from pretrainer.evaluation.score import score
    from pretrainer.hf.load import load_weights
    from pretrainer.models.build import reconfigured
    from pretrainer.models.placed import Placed
    from pretrainer.parallel.device import pick_device
    from pretrainer.parallel.grid import Grid

    grid = Grid(pick_device(device, "device"))
    length = (
        workload(objective, objective.source(records[0])).tokens
        if kind.layout in MEDIA
        else seq_len
    )
    batch_size = max(1, int(BATCH_TOKENS[grid.device.type] // length))
    if kind.has_reference:
        other = Placed(_reference(saved, reference, grid.device), grid)
        measure_references(other, objective, records, batch_size)
        del other
    model = reconfigured(load_weights(saved, grid.device), shape)
    with Progress("Scoring", 1) as progress:
        metrics = score(Placed(model, grid), objective, records, batch_size, None, progress)
    if kind.reads == "speech":
        from pretrainer.evaluation.transcripts import error_rates

        metrics |= error_rates(model, tokenizer, records)
    return metrics
