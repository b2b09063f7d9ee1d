"""Rebuilding the objective with which a saved model is evaluated or makes predictions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pretrainer.core.config import value_or
from pretrainer.core.errors import UserError
from pretrainer.data.config import DataConfig
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.model_io.embedding_defaults import inherited_settings, with_embedding_defaults
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.models.architecture import Architecture
from pretrainer.models.families import HF_FAMILIES
from pretrainer.models.requirements import require_compatible, require_modality
from pretrainer.models.rope_scaling import check_eval_length
from pretrainer.objectives.batch_sampler import estimate_workload
from pretrainer.objectives.common.data_checks import objective_class_for, require_one_tokenizer
from pretrainer.objectives.config import OBJECTIVES, ObjectiveConfig
from pretrainer.tokenization.processor import Processor

if TYPE_CHECKING:
    from pretrainer.models.parallelize import ParallelModel

BATCH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 16384}
_TASK_BY_HEAD = {"tag": "ner", "span": "extractive_qa", "choice": "multiple_choice"}


def _task_of(arch: Architecture) -> str | None:
    """Infer the task from the model's head, or return None if it has no task head."""
    if "cls" not in arch.head.kinds:
        return next(
            (_TASK_BY_HEAD[head] for head in arch.head.kinds if head in _TASK_BY_HEAD), None
        )
    if arch.embedding.patches:
        return "vit"
    return "classifier" if arch.head.problem == "single_label" else arch.head.problem


def _usual_objective(arch: Architecture, for_task: bool) -> str:
    if not for_task and (family := HF_FAMILIES.get(arch.family)):
        return family.objective
    if arch.decoder_layers:
        return "text2text" if for_task else "mt"
    return "mlm" if "mlm" in arch.head.kinds else "lm"


def _is_task(name: str) -> bool:
    return name in OBJECTIVES.names() and OBJECTIVES[name].is_task


def _objective_config(
    source: PretrainedSource, overrides: Mapping[str, Any], for_task: bool
) -> ObjectiveConfig:
    """Return the objective's config, and check that the model has the heads for it.

    It is the objective that `overrides` names, or else the one that the model was trained with, or
    else the usual one for the architecture.
    """
    arch = source.arch
    stored = source.training.get("objective")
    if not stored or (for_task and not _is_task(stored["name"])):
        stored = {"name": _task_of(arch) or _usual_objective(arch, for_task)}
    name = ObjectiveConfig.parse({"name": overrides.get("name", stored["name"])}, "objective.").name
    values = {**stored, **overrides} if name == stored["name"] else overrides
    config = ObjectiveConfig.parse(values, "objective.")
    objective_class = OBJECTIVES[config.name]
    require_modality(arch.modality, objective_class.requirements.modality, config.name, source.name)
    if for_task and not objective_class.is_task:
        raise UserError(
            f"{source.name} is not fine-tuned for a task, as `predict` needs. Run `pretrainer "
            "finetune` on it, or use `generate`, `fill-mask` or `embed`."
        )
    if missing := [head for head in objective_class.heads if head not in arch.head.kinds]:
        raise UserError(
            f"objective: {config.name} needs the {missing[0]} head, and {source.name} has "
            f"{' and '.join(arch.head.kinds) or 'none'}. Name an objective that it was trained on."
        )
    return config


def _processor_for(source: PretrainedSource, config: ObjectiveConfig) -> Processor:
    """Return the model's processor as the objective uses it, or refuse one that cannot serve."""
    objective_class = OBJECTIVES[config.name]
    requirements = objective_class.requirements
    processor = source.require_processor()
    if not requirements.needs_image_tokenizer:
        processor = replace(processor, image_tokenizer=None)  # avoids computing unused VQ tokens
    elif not processor.image_tokenizer:
        raise UserError(
            f"{source.name} has no image tokenizer, so {config.name} has no VQ tokens to score."
        )
    if requirements.modality == "images":
        return processor
    tokenizer = processor.require_text(objective_class.special_tokens, config.name)
    require_one_tokenizer(objective_class, processor, config.name, source.name)
    if not inherited_settings(objective_class, source):
        tokenizer = objective_class.adapt_tokenizer(config.options(), tokenizer)
    if tokenizer.size > source.arch.vocab_size:
        raise UserError(
            f"objective.template: {source.name} lacks its special tokens. Name another."
        )
    return replace(processor, tokenizer=tokenizer)


class SavedObjective:
    """A saved model with its objective, checked as far as possible without data or torch."""

    def __init__(
        self,
        source: PretrainedSource,
        data: DataConfig,
        overrides: Mapping[str, Any],
        for_task: bool = False,
    ) -> None:
        """`overrides` holds `objective.*` keys. With `for_task`, the objective must be a task."""
        name, arch = source.name, source.arch
        config = _objective_config(source, overrides, for_task)
        objective_class = OBJECTIVES[config.name]
        settings = inherited_settings(objective_class, source)
        usual_length = min(settings.max_length or 0, arch.max_positions) if settings else 0
        seq_len = value_or(data.seq_len, usual_length or source.seq_len)
        check_eval_length(arch, seq_len, name, "Lower --seq-len.")
        processor = _processor_for(source, config)
        options = with_embedding_defaults(objective_class, config.options(), source)
        from_model = [key for key in ("labels", "crf") if key in type(options).model_fields]
        options = options.replace(**{key: arch.setting(key) for key in from_model})
        self.source = source
        self.name = config.name
        self.objective = objective_class_for(objective_class, data)(
            options, processor, seq_len, data, arch.dual
        )
        required = self.objective.model_requirements(config.name)
        other_head = (
            required.problem != arch.head.problem or required.groups != arch.head.label_groups
        )
        if "cls" in objective_class.heads and (other_head or (required.dual and not arch.dual)):
            raise UserError(f"objective: {name} has the head of another task than {config.name}.")
        max_positions = (
            arch.max_positions if "learned" in arch.positions.kinds else required.positions
        )
        targets = arch.head.kinds if arch.hf_model else objective_class.heads
        self.arch = arch.with_settings(targets=targets, max_positions=max_positions)
        require_compatible(self.arch, required, name)

    def batch_size(self, dataset: TokenizedDataset, device: str) -> int:
        """Return a batch size that holds about the device's `BATCH_TOKENS`."""
        from pretrainer.parallel.device import pick_device

        objective = self.objective
        length = float(objective.seq_len)
        if objective.schema.is_media or objective.is_task:
            length = estimate_workload(objective, objective.validation_source(dataset)).tokens
        return int(min(max(1, BATCH_TOKENS[pick_device(device, "device").type] // length), 256))

    def load_model(self, device: str) -> "ParallelModel":
        """Load the weights onto `device`, with only the heads that the objective uses."""
        from pretrainer.model_io.load.weights import load_weights
        from pretrainer.models.build import rebuild_with_shared_weights
        from pretrainer.models.parallelize import ParallelModel
        from pretrainer.parallel.device import pick_device
        from pretrainer.parallel.mesh import Mesh

        mesh = Mesh(pick_device(device, "device"))
        return ParallelModel(
            rebuild_with_shared_weights(load_weights(self.source, mesh.device), self.arch), mesh
        )
