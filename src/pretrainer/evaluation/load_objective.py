"""The objective that a stored model is scored by, or predicts with."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pretrainer.core.config import value_or
from pretrainer.core.errors import UserError
from pretrainer.data.config import DataConfig
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.models.architecture import Architecture
from pretrainer.models.families import HF_FAMILIES
from pretrainer.models.requirements import require_fit, require_modality
from pretrainer.models.rope_scaling import review_length
from pretrainer.objectives.batch_sampler import workload
from pretrainer.objectives.common.data_checks import for_corpora, require_one_side
from pretrainer.objectives.config import OBJECTIVES, ObjectiveConfig

if TYPE_CHECKING:
    from pretrainer.models.parallelize import ParallelModel

BATCH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 16384}
_TASKS = {"tag": "ner", "span": "extractive_qa", "choice": "multiple_choice"}


def _task_of(arch: Architecture) -> str | None:
    if "cls" not in arch.head.kinds:
        return next((_TASKS[head] for head in arch.head.kinds if head in _TASKS), None)
    if arch.embedding.patches:
        return "vit"
    return "classifier" if arch.head.problem == "single_label" else arch.head.problem


def _is_task(name: str) -> bool:
    return name in OBJECTIVES.names() and OBJECTIVES[name].is_task


def _config(saved: PretrainedSource, given: Mapping[str, Any], for_task: bool) -> ObjectiveConfig:
    """Return what the model was trained on, or else its kind's usual objective, unless `given`."""
    arch, own = saved.arch, saved.training.get("objective")
    if not own or (for_task and not _is_task(own["name"])):
        family = HF_FAMILIES.get(arch.family)
        usual = "mt" if arch.decoder_layers else "mlm" if "mlm" in arch.head.kinds else "lm"
        usual = "text2text" if for_task and arch.decoder_layers else usual
        own = {"name": _task_of(arch) or (family.objective if family and not for_task else usual)}
    name = ObjectiveConfig.parse({"name": given.get("name", own["name"])}, "objective.").name
    config = ObjectiveConfig.parse({**own, **given} if name == own["name"] else given, "objective.")
    kind = OBJECTIVES[config.name]
    require_modality(arch.modality, kind.modality, config.name, saved.name)
    if for_task and not kind.is_task:
        raise UserError(
            f"{saved.name} is not fine-tuned for a task, as `predict` needs. Run `pretrainer "
            "finetune` on it, or use `generate`, `fill-mask` or `embed`."
        )
    if missing := [head for head in kind.heads if head not in arch.head.kinds]:
        raise UserError(
            f"objective: {config.name} needs the {missing[0]} head, and {saved.name} has "
            f"{' and '.join(arch.head.kinds) or 'none'}. Name an objective that it was trained on."
        )
    return config


class SavedObjective:
    """Everything is checked here that needs no data and no torch."""

    def __init__(
        self,
        saved: PretrainedSource,
        data: DataConfig,
        given: Mapping[str, Any],
        for_task: bool = False,
    ) -> None:
        """`given` holds keys of the section `objective`."""
        name, arch, seq_len = saved.name, saved.arch, value_or(data.seq_len, saved.seq_len)
        review_length(arch, seq_len, name, "Lower --seq-len.")
        config = _config(saved, given, for_task)
        kind, tokenizer, options = (
            OBJECTIVES[config.name],
            saved.require_tokenizer(),
            config.options(),
        )
        if kind.modality != "images":
            tokenizer.require(kind.special_tokens, config.name)
        if kind.needs_image_tokenizer and not tokenizer.codebook:
            raise UserError(
                f"{name} has no image tokenizer, so {config.name} has no codes to score."
            )
        if (
            tokenizer.codebook and not kind.needs_image_tokenizer
        ):  # which would be computed for nothing
            tokenizer = tokenizer.with_medium(tokenizer.medium)
        require_one_side(kind, tokenizer, config.name, name)
        if (tokenizer := kind.fitted(options, tokenizer)).size > arch.vocab_size:
            raise UserError(f"objective.template: {name} lacks its special tokens. Name another.")
        own = {key: arch.setting(key) for key in ("labels", "crf")}
        options = options.replace(
            **{k: x for k, x in own.items() if k in type(options).model_fields}
        )
        self.saved, self.name = saved, config.name
        self.objective = for_corpora(kind, data)(options, tokenizer, seq_len, data, arch.dual)
        needs = self.objective.needs(config.name)
        other = needs.problem != arch.head.problem or needs.groups != arch.head.label_groups
        if "cls" in kind.heads and (other or needs.dual > arch.dual):
            raise UserError(f"objective: {name} has the head of another task than {config.name}.")
        longest = arch.max_positions if "learned" in arch.positions.kinds else needs.positions
        targets = arch.head.kinds if arch.hf_model else kind.heads
        self.arch = arch.with_settings(targets=targets, max_positions=longest)
        require_fit(self.arch, needs, name)

    def batch_size(self, records: TokenizedDataset, device: str) -> int:
        from pretrainer.parallel.device import pick_device

        objective, length = self.objective, float(self.objective.seq_len)
        if schema_of(objective.layout).is_media or objective.is_task:
            length = workload(objective, objective.validation_source(records)).tokens
        return int(min(max(1, BATCH_TOKENS[pick_device(device, "device").type] // length), 256))

    def placed(self, device: str) -> "ParallelModel":
        from pretrainer.model_io.load.weights import load_weights
        from pretrainer.models.build import reconfigured
        from pretrainer.models.parallelize import ParallelModel
        from pretrainer.parallel.device import pick_device
        from pretrainer.parallel.mesh import Mesh

        grid = Mesh(pick_device(device, "device"))
        return ParallelModel(reconfigured(load_weights(self.saved, grid.device), self.arch), grid)
