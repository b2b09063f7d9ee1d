"""The config of `curate`."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from pretrainer.core.config import Location, Section
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path
from pretrainer.core.overrides import assign, from_mapping, parse_override, read_yaml
from pretrainer.curation.dedup.config import DedupKeys
from pretrainer.curation.filters.config import RuleKeys
from pretrainer.curation.filters.content_config import ContentKeys, as_list
from pretrainer.curation.sources.config import ExtractionKeys
from pretrainer.data.config import Corpus, DataConfig, Reading
from pretrainer.data.objects.corpora import store_corpora, store_data_section
from pretrainer.engine.config import EngineConfig

JobSource = Mapping[str, Any] | str | os.PathLike[str] | None


class CurateConfig(ContentKeys, RuleKeys, DedupKeys, ExtractionKeys):
    """The stages of curation. Each stage's module defines its own keys."""

    preset: Literal["safe", "web"] = "safe"
    """`safe` extracts text and removes duplicates, and judges no content. `web` also applies
    FineWeb-2's rules on language and quality, and masks personal data and keys."""
    filters: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """[Your own filters](curation.md#your-own-filter), each as `FILE.py:FUNCTION` or
    `MODULE:FUNCTION`."""


class CurationJob(Section):
    """Everything that `curate` is told."""

    out: Location
    data: DataConfig
    curate: CurateConfig = CurateConfig()
    """These belong to [`curate`](curation.md), which also takes `out`, `engine`, `data.train`,
    `data.valid` and the `data` keys for reading files."""
    engine: EngineConfig = EngineConfig()

    @model_validator(mode="after")
    def _only_reading_keys(self) -> Self:
        if others := self.data.model_fields_set - {"train", "valid", *Reading.model_fields}:
            raise ValueError(f"data.{min(others)}: this key is for training. Remove it.")
        if any(corpus.format == "examples" for corpus in self.data.corpora("train")):
            raise ValueError("data.format: examples hold token ids, and curate needs text.")
        return self

    def settings(self) -> dict[str, Any]:
        """Return the keys that decide the output: the given `data` keys, and all of `curate`."""
        given = self.model_dump(mode="json", exclude_unset=True)
        defaults = CurateConfig().model_dump(mode="json")
        return {"data": given["data"], "curate": defaults | given.get("curate", {})}

    def corpora(self) -> list[Corpus]:
        """Return the corpora to curate. Broken records stop the job only if the user says so."""
        data = self.data
        if "on_error" not in data.model_fields_set:
            data = data.replace(on_error="skip")
        return data.corpora("train")


def _store_objects(settings: dict[str, Any]) -> dict[str, Any]:
    """Replace each dataset, DataFrame or list of texts with a reference to its stored copy."""
    if isinstance(data := settings.get("data"), dict):
        settings["data"] = store_data_section(data)
    if isinstance(keys := settings.get("curate"), dict):
        for key in keys.keys() & {"decontaminate", "good_examples"}:
            keys[key] = store_corpora(keys[key], f"curate.{key}", None)
    return settings


def load_job(source: JobSource, overrides: Sequence[str]) -> CurationJob:
    """Build the config from a YAML file or a mapping, and `key=value` overrides."""
    settings: dict[str, Any] = {}
    if isinstance(source, str | os.PathLike):
        path = user_path(source)
        if path.suffix not in (".yaml", ".yml"):
            raise UserError(f"{source} is not a YAML file. To curate it, write data.train={source}")
        settings = read_yaml(path)
    elif source is not None:
        settings = _store_objects(from_mapping(source))
    changes = [parse_override(override) for override in overrides]
    for listed in ("data.train", "data.valid", "curate.decontaminate", "curate.filters"):
        if len({str(value) for key, value in changes if key == listed}) > 1:
            raise UserError(f"{listed} is given twice. For several, write '{listed}=[a, b]'.")
    for key, value in changes:
        assign(settings, key, value)
    job = CurationJob.parse({"out": "-", "data": {}} | settings)
    if job.data.train is None:
        raise UserError("data.train: this key is required. Name the input, as in data.train=crawl/")
    if "out" not in settings:
        raise UserError("out: this key is required. Name the output folder, as in out=curated")
    return job
