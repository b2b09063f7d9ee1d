"""Scoring a stored model on files."""

from collections.abc import Mapping
from typing import Any

from pretrainer.core.config import chosen
from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.data.config import DataConfig
from pretrainer.data.locate import locate
from pretrainer.data.prepare import prepare_corpus
from pretrainer.hf.families import HF_FAMILIES
from pretrainer.hf.locate import Saved, find_model
from pretrainer.models.fit import require_fit
from pretrainer.objectives.config import OBJECTIVES, ObjectiveConfig
from pretrainer.objectives.sources import require_examples, require_one_side, review_records

BATCH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 16384}


def _objective(saved: Saved, given: Mapping[str, Any]) -> ObjectiveConfig:
    """Return what the model was trained on, or else its kind's usual objective, unless `given`."""
    shape, own = saved.shape, saved.training.get("objective")
    if not own:
        family = HF_FAMILIES.get(shape.family)
        own = {"name": "cls" if "cls" in shape.targets else family.objective if family else "lm"}
    same = given.get("name", own["name"]) == own["name"]
    config = ObjectiveConfig.parse({**own, **given} if same else given, "objective.")
    kind = OBJECTIVES[config.name]
    if missing := [head for head in kind.heads if head not in shape.targets]:
        raise UserError(
            f"objective: {config.name} needs the {missing[0]} head, and {saved.name} has "
            f"{' and '.join(shape.targets) or 'none'}. Name an objective that it was trained on."
        )
    return config


def evaluate_model(
    name: str, data: DataConfig, given: Mapping[str, Any], device: str
) -> dict[str, Any]:
    """`given` holds keys of the section `objective`."""
    corpora = [locate(corpus, "--data") for corpus in data.corpora("valid")]
    saved = find_model(name)
    shape, seq_len = saved.shape, chosen(data.seq_len, saved.seq_len)
    if "learned" in shape.positions and seq_len > shape.max_positions:
        raise UserError(f"{name} has {shape.max_positions} positions. Lower --seq-len.")
    config = _objective(saved, given)
    kind, tokenizer = OBJECTIVES[config.name], saved.own_tokenizer()
    tokenizer.require(kind.special_tokens, config.name)
    require_one_side(kind, tokenizer, config.name, name)
    tokenizer = tokenizer.framed() if kind.frames else tokenizer
    prepared = [prepare_corpus(part, tokenizer, kind.layout, split=False) for part in corpora]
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

    from pretrainer.evaluation.score import score
    from pretrainer.hf.load import load_weights
    from pretrainer.models.placed import Placed
    from pretrainer.parallel.device import pick_device
    from pretrainer.parallel.grid import Grid

    model = load_weights(saved, pick_device(device, "device")).reconfigured(shape, 0)
    batch_size = max(1, BATCH_TOKENS[model.device.type] // seq_len)
    with Progress("Scoring", 1) as progress:
        return score(
            Placed(model, Grid(model.device)), objective, records, batch_size, None, progress
        )
