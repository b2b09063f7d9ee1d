"""The objective that a stored model is scored by, or predicts with."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pretrainer.core.config import chosen
from pretrainer.core.errors import UserError
from pretrainer.data.config import MEDIA, DataConfig
from pretrainer.data.store.dataset import Records
from pretrainer.model_io.load.pretrained import Saved
from pretrainer.models.families import HF_FAMILIES
from pretrainer.models.requirements import require_fit, require_reads
from pretrainer.models.rope_scaling import review_length
from pretrainer.nn.config import Architecture
from pretrainer.objectives.batch_sampler import workload
from pretrainer.objectives.common.data_checks import for_corpora, require_one_side
from pretrainer.objectives.config import OBJECTIVES, ObjectiveConfig

if TYPE_CHECKING:
    from pretrainer.models.parallelize import Placed

BATCH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 16384}
_TASKS = {"tag": "ner", "span": "extractive_qa", "choice": "multiple_choice"}


def _task_of(shape: Architecture) -> str | None:
    if "cls" not in shape.targets:
        return next((_TASKS[head] for head in shape.targets if head in _TASKS), None)
    if shape.patches:
        return "vit"
    return "classifier" if shape.problem == "single_label" else shape.problem


def _is_task(name: str) -> bool:
    return name in OBJECTIVES.names() and OBJECTIVES[name].judged


def _config(saved: Saved, given: Mapping[str, Any], for_task: bool) -> ObjectiveConfig:
    """Return what the model was trained on, or else its kind's usual objective, unless `given`."""
    shape, own = saved.shape, saved.training.get("objective")
    if not own or (for_task and not _is_task(own["name"])):
        family = HF_FAMILIES.get(shape.family)
        usual = "mt" if shape.decoder_layers else "mlm" if "mlm" in shape.targets else "lm"
        usual = "text2text" if for_task and shape.decoder_layers else usual
        own = {"name": _task_of(shape) or (family.objective if family and not for_task else usual)}
    name = ObjectiveConfig.parse({"name": given.get("name", own["name"])}, "objective.").name
    config = ObjectiveConfig.parse({**own, **given} if name == own["name"] else given, "objective.")
    kind = OBJECTIVES[config.name]
    require_reads(shape.reads, kind.reads, config.name, saved.name)
    if for_task and not kind.judged:
        raise UserError(
            f"{saved.name} is not fine-tuned for a task, as `predict` needs. Run `pretrainer "
            "finetune` on it, or use `generate`, `fill-mask` or `embed`."
        )
    if missing := [head for head in kind.heads if head not in shape.targets]:
        raise UserError(
            f"objective: {config.name} needs the {missing[0]} head, and {saved.name} has "
            f"{' and '.join(shape.targets) or 'none'}. Name an objective that it was trained on."
        )
    return config


class SavedObjective:
    """Everything is checked here that needs no data and no torch."""

    def __init__(
        self, saved: Saved, data: DataConfig, given: Mapping[str, Any], for_task: bool = False
    ) -> None:
        """`given` holds keys of the section `objective`."""
        name, shape, seq_len = saved.name, saved.shape, chosen(data.seq_len, saved.seq_len)
        review_length(shape, seq_len, name, "Lower --seq-len.")
        config = _config(saved, given, for_task)
        kind, tokenizer, options = OBJECTIVES[config.name], saved.own_tokenizer(), config.options()
        if kind.reads != "images":
            tokenizer.require(kind.special_tokens, config.name)
        if kind.coded and not tokenizer.codebook:
            raise UserError(
                f"{name} has no image tokenizer, so {config.name} has no codes to score."
            )
        if tokenizer.codebook and not kind.coded:  # which would be computed for nothing
            tokenizer = tokenizer.with_medium(tokenizer.medium)
        require_one_side(kind, tokenizer, config.name, name)
        if (tokenizer := kind.fitted(options, tokenizer)).size > shape.vocab_size:
            raise UserError(f"objective.template: {name} lacks its special tokens. Name another.")
        own = {key: getattr(shape, key) for key in ("labels", "crf")}
        options = options.replace(
            **{k: x for k, x in own.items() if k in type(options).model_fields}
        )
        self.saved, self.name = saved, config.name
        self.objective = for_corpora(kind, data)(options, tokenizer, seq_len, data, shape.dual)
        needs = self.objective.needs(config.name)
        other = needs.problem != shape.problem or needs.groups != shape.label_groups
        if "cls" in kind.heads and (other or needs.dual > shape.dual):
            raise UserError(f"objective: {name} has the head of another task than {config.name}.")
        longest = shape.max_positions if "learned" in shape.positions else needs.positions
        targets = shape.targets if shape.foreign else kind.heads
        self.shape = shape.replace(targets=targets, max_positions=longest)
        require_fit(self.shape, needs, name)

    def batch_size(self, records: Records, device: str) -> int:
        from pretrainer.parallel.device import pick_device

        objective, length = self.objective, float(self.objective.seq_len)
        if objective.layout in MEDIA or objective.judged:
            length = workload(objective, objective.held_out_source(records)).tokens
        return int(min(max(1, BATCH_TOKENS[pick_device(device, "device").type] // length), 256))

    def placed(self, device: str) -> "Placed":
        from pretrainer.model_io.load.weights import load_weights
        from pretrainer.models.build import reconfigured
        from pretrainer.models.parallelize import Placed
        from pretrainer.parallel.device import pick_device
        from pretrainer.parallel.mesh import Grid

        grid = Grid(pick_device(device, "device"))
        return Placed(reconfigured(load_weights(self.saved, grid.device), self.shape), grid)
