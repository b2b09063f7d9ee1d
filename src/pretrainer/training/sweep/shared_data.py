"""Gives a sweep's trials one tokenizer, and checks that they have the same validation data.

Left alone, each trial would train a tokenizer that suits its own budget and mixture, and the
losses per token could not be compared.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.files import atomic_folder, remove_partial, value_digest
from pretrainer.data.saved.sources import source_of_tokenizer
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import PreparedData, locate_data
from pretrainer.training.inputs.tokenizer import new_pipeline, train_section_tokenizer
from pretrainer.training.planning.scaling_rules import nominal_tokens
from pretrainer.training.sweep.trial import Trial

SECTIONS = ("tokenizer", "target_tokenizer")


def _trains_tokenizer(config: Config, key: str) -> bool:
    section = getattr(config, key)
    if section is None or section.path or section.kind == "virtual" or config.model.path:
        return False
    if config.objective.teacher_name:  # a student takes its teacher's
        return False
    return OBJECTIVES[config.objective.name].requirements.modality != "images"


def _folder_name(config: Config, key: str) -> str:
    """Return a name that is the same for all the configs that can share the section's tokenizer.

    Each fold has its own, since a tokenizer must not have seen the fold's validation records.
    """
    objective = OBJECTIVES[config.objective.name]
    return value_digest(
        key,
        getattr(config, key).model_dump(mode="json", exclude_defaults=True),
        config.target_tokenizer is None,
        objective.layout,
        sorted(objective.tokenizer_roles()),
        new_pipeline(config),
        config.data.folds,
        config.data.fold,
    )[:8]


def _config_for_tokenizer(configs: Sequence[Config]) -> Config:
    """Return a config whose tokenizer suits the largest budget, and favours no trial's corpus."""
    config = max(configs, key=nominal_tokens)
    if sizes := [x.model.vocab_size for x in configs if isinstance(x.model.vocab_size, int)]:
        config = config.replace(model=config.model.replace(vocab_size=min(sizes)))
    if any(other.data.train != config.data.train for other in configs):
        corpora = [x for other in configs for x in other.data.train or () if x.weight != 0]
        by_path = {corpus.path: corpus.replace(weight=None) for corpus in corpora}
        config = config.replace(data=config.data.replace(train=tuple(by_path.values())))
    return config


def with_tokenizer_at(config: Config, key: str, path: str) -> Config:
    """Return `config` with the tokenizer of the section `key` loaded, instead of trained."""
    loaded = {"path": path, "kind": "auto", "vocab_size": "auto", "lowercase": "auto"}
    return config.replace(**{key: getattr(config, key).replace(**loaded)})


def _save_tokenizer(config: Config, key: str, folder: Path) -> None:
    """Train a tokenizer into `folder`, unless the data is a saved corpus, which brings its own."""
    corpora = locate_data(config)[0]
    if source_of_tokenizer(corpora) is None:
        tokenizer = train_section_tokenizer(config, key, corpora)
        remove_partial(folder.parent, folder.name)
        with atomic_folder(folder) as temporary:
            tokenizer.save(temporary)


def share_tokenizers(configs: Mapping[str, Config], home: Path) -> dict[str, Config]:
    """Return the configs with the paths of tokenizers in `home`, and train those that it lacks."""
    shared = dict(configs)
    for key in SECTIONS:
        groups = defaultdict(list)
        for name, config in configs.items():
            if _trains_tokenizer(config, key):
                groups[home.absolute() / _folder_name(config, key)].append(name)
        for folder, names in groups.items():
            if not folder.exists():
                _save_tokenizer(_config_for_tokenizer([configs[x] for x in names]), key, folder)
            if folder.exists():
                shared |= {x: with_tokenizer_at(shared[x], key, str(folder)) for x in names}
    return shared


def as_begun(config: Config, requested: Config) -> Config:
    """Return `config` with the shared tokenizers that its run began with, wherever they were."""
    for key in SECTIONS:
        if _trains_tokenizer(config, key) and (section := getattr(requested, key)) and section.path:
            config = with_tokenizer_at(config, key, section.path)
    return config


def validation_fingerprints(data: PreparedData) -> list[str]:
    """Return the fingerprints of a run's validation tokens. The list is empty if it has none."""
    datasets = [corpus.main for corpus in data.valid] + [corpus.held_out for corpus in data.train]
    return sorted(dataset.fingerprint for dataset in datasets if len(dataset))


def _validation_files(config: Config) -> list[dict[str, Any]]:
    corpora = config.data.corpora("valid") or config.data.corpora("train")
    return [corpus.model_dump(exclude={"weight"}) for corpus in corpora]


def require_same_validation(trials: Sequence[Trial], fingerprints: Mapping[str, list[str]]) -> None:
    """Raise unless each trial has validation data, and the same as the others of its fold.

    Under different tokenizers the fingerprints differ, and the same files then suffice.
    """
    first_of_fold: dict[tuple[int | None, int | None], Trial] = {}
    for trial in trials:
        if not fingerprints[trial.name]:
            raise UserError(
                "data.valid: a sweep is judged on validation data, and the corpus is too small to "
                "hold any out. Set data.valid."
            )
        data = trial.config.data
        first = first_of_fold.setdefault((data.folds, data.fold), trial)
        same_files = _validation_files(first.config) == _validation_files(trial.config)
        if not same_files and fingerprints[first.name] != fingerprints[trial.name]:
            raise UserError(
                f"data.valid: the trials {first.name} and {trial.name} would be validated on "
                "different data, so their scores could not be compared. Give all trials the same "
                "data.valid, and read it in the same way."
            )
