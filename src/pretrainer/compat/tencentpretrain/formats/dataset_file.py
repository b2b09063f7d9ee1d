"""Writes and opens the file that `--dataset_path` names, and translates it into config keys.

Pretrainer writes a zip archive of the raw corpus and its preprocessing flags. The tokens stay in
the cache, so the archive can move to another machine, which tokenizes it again. TencentPretrain's
own pickled files are read too, through `pickled_dataset`.
"""

import json
import shutil
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from pretrainer.compat.tencentpretrain.flags import SpecAugment
from pretrainer.compat.tencentpretrain.formats import pickled_dataset, sft_corpus
from pretrainer.compat.tencentpretrain.formats.model_import import files_digest
from pretrainer.compat.tencentpretrain.settings import Keys, Settings
from pretrainer.compat.tencentpretrain.tokenizer_keys import tokenizer_digest
from pretrainer.core.errors import UserError, first_line
from pretrainer.core.files import (
    atomic,
    parse_versioned,
    read_versioned,
    user_path,
    value_digest,
    write_versioned,
)
from pretrainer.data.config import Corpus, Reading
from pretrainer.data.discovery.locate import locate
from pretrainer.data.preprocess.prepare import prepare_corpus
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.cache import cached
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer

FORMAT, VERSION = "tencentpretrain-dataset", 1
MANIFEST, CORPUS, EXAMPLES = "dataset.json", "corpus", "examples.jsonl"
_MASKING = ("whole_word_masking", "span_masking", "span_geo_prob", "span_max_length")
# The flags that are options of an objective, under the same names.
_OPTIONS = (*_MASKING, "short_seq_prob", "full_sentences", "sentence_selection_strategy")
_SHARED_DATALOADER = {"llm_pretrain": "lm", "albert": "bert"}


def _objective_name(processor: str) -> str:
    return "lm" if processor.startswith("llm_") else processor


@dataclass(frozen=True)
class DatasetSpec:
    """A dataset's corpus and preprocessing flags, from which a run's config keys are made."""

    corpus: Keys  # an entry of `data.train`
    settings: Settings  # including the flags that the dataset was preprocessed with
    version: int = Reading().version  # the `data.version` that it was preprocessed under

    @property
    def processor(self) -> str:
        return self.settings.data_processor

    @property
    def seq_len(self) -> int:
        """The `data.seq_len`. Unlike `--seq_length`, it omits a token that is only a target."""
        length = self.settings.seq_length
        if self.processor == "gsg" and self.corpus["format"] == "examples":
            return max(length, self.settings.tgt_seq_length)
        return length - 1 if self.processor in ("llm_sft", "s2t") else length

    def config_keys(self) -> Keys:
        """Return the `objective` section and the `data` keys, except `data.seq_len`."""
        keys: Keys = {"objective": self.objective_section()}
        keys |= {"data.train": [self.corpus], "data.version": self.version}
        if OBJECTIVES[_objective_name(self.processor)].requirements.keeps_records_whole:
            keys["data.long_records"] = "truncate"  # as TencentPretrain does with a long pair
        return keys

    def objective_section(self) -> Keys:
        settings = self.settings
        name = _objective_name(self.processor)
        accepted = OBJECTIVES[name].Options.model_fields
        unused = () if settings.span_masking else ("span_geo_prob", "span_max_length")
        keys = {x: getattr(settings, x) for x in _OPTIONS if x in accepted and x not in unused}
        if "label_smoothing" in accepted:
            keys["label_smoothing"] = settings.label_smoothing or 0.0
        if name == "mlm":
            keys["mask_rate"] = 0.15  # TencentPretrain has no flag for it
        if "labels_num" in accepted and settings.labels_num:
            keys["labels_num"] = settings.labels_num
        if "target_len" in accepted:
            keys["target_len"] = settings.tgt_seq_length
        if "crop" in accepted:
            steps = settings.image_preprocess
            keys |= {"crop": 0.08 if "crop" in steps else 1.0, "flip": "horizontal_flip" in steps}
        if name == "s2t":
            keys |= specaugment_keys(settings)
        return {"name": name} | keys


def specaugment_keys(settings: Settings) -> Keys:
    """Translate the `specaugment` mapping into options of a speech objective."""
    config = SpecAugment.parse(settings.specaugment, "specaugment.")
    if config.time_warp_W or config.mask_value is not None:
        raise settings.unsupported(
            "specaugment",
            "Pretrainer has no time warping, and fills masks with the mean. Remove time_warp_W and "
            "mask_value.",
        )
    return {
        "frequency_masks": config.freq_mask_N,
        "frequency_mask_bins": config.freq_mask_F,
        "time_masks": config.time_mask_N,
        "time_mask_frames": config.time_mask_T,
        "time_mask_share": config.time_mask_p,
    }


def _tokenize_sft_corpus(path: Path, length: int, tokenizer: Tokenizer) -> str:
    files = locate(Corpus(path=str(path), format="jsonl"), "--corpus_path")
    key = value_digest(VERSION, files.digest, tokenizer_digest(tokenizer), length)

    def build(folder: Path) -> None:
        sft_corpus.write_examples(files, tokenizer, length, folder / EXAMPLES)

    return cached("datasets", key, f"reading {path}", build, lambda folder: str(folder / EXAMPLES))


def _corpus_entry(path: Path, settings: Settings, processor: Processor) -> Keys:
    """Return the `data.train` entry that reads a corpus in TencentPretrain's format."""
    data_processor = settings.data_processor
    layout = OBJECTIVES[_objective_name(data_processor)].layout
    if data_processor == "llm_sft":
        tokenizer = processor.require_text(["eos"], "llm_sft")
        examples = _tokenize_sft_corpus(path, settings.seq_length, tokenizer)
        return {"path": examples, "format": "examples"}
    entry = {"path": str(path)}
    if schema_of(layout).is_media:
        return entry | {"format": "tsv"}
    if layout in ("pairs", "labelled"):  # TencentPretrain also skips malformed lines, but silently
        return entry | {"format": "tsv", "header": False, "quoting": False, "on_error": "skip"}
    if layout == "documents" and (settings.json_format_corpus or data_processor == "llm_pretrain"):
        return entry | {"format": "jsonl"}
    separator = "line" if layout == "documents" else "blank_line"
    return entry | {"format": "text", "documents": separator}


def _tokenizer_digests(processor: Processor) -> list[str]:
    source = processor.tokenizer
    return [tokenizer_digest(source), tokenizer_digest(processor.target_tokenizer or source)]


def _require_file(name: str, flag: str) -> Path:
    if not (path := user_path(name)).is_file():
        raise UserError(f"--{flag}: {path} is not a file. Check the path.")
    return path


def write_dataset(settings: Settings, processor: Processor) -> tuple[DatasetSpec, Keys]:
    """Tokenize the corpus into the cache, and write its archive. Return the spec and the counts."""
    path = _require_file(settings.require("corpus_path"), "corpus_path")
    out = user_path(settings.dataset_path)
    if out.is_dir() or not out.parent.is_dir() or (out.exists() and out.samefile(path)):
        raise UserError(
            f"--dataset_path: cannot write {out}. Name another file, in a folder that exists."
        )
    dataset = DatasetSpec(_corpus_entry(path, settings, processor), settings)
    options = dataset.objective_section()
    objective = OBJECTIVES[options["name"]]
    corpus = Corpus.parse(dataset.corpus | {"split": "train"})
    files = locate(corpus, "--corpus_path", objective.layout)
    flags = ["data_processor", "json_format_corpus", *(x for x in _OPTIONS if x in options)]
    has_text = objective.requirements.modality != "images"
    if has_text:
        processor.require_text(objective.special_tokens, options["name"])
        flags.append("seq_length")
    if "target_len" in options:
        flags.append("tgt_seq_length")
    if schema_of(objective.layout).is_media:
        from pretrainer.data.media.reader import MediaReader

        counts = {"records": sum(1 for _ in MediaReader(files, objective.layout))}
    else:
        files.holds_out = True
        prepared = prepare_corpus(files, processor, objective.layout)
        prepared.print_summary()
        counts = {key: prepared.summary()[key] for key in ("records", "tokens", "skipped")}
    manifest = {
        "format": f"pretrainer-{FORMAT}",
        "version": VERSION,
        "flags": {name: getattr(settings, name) for name in flags},
        "tokenizers": _tokenizer_digests(processor) if has_text else [],
        "corpus": str(path.absolute()),
        "digest": files_digest(path),
        "data_version": dataset.version,
    }
    with (
        atomic(out) as temporary,
        zipfile.ZipFile(
            temporary, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
        ) as archive,
    ):
        archive.writestr(MANIFEST, json.dumps(manifest, indent=2))
        archive.write(path, CORPUS)
    return dataset, {"path": str(out), **counts}


def _find_corpus(archive: zipfile.ZipFile, manifest: Keys, path: Path) -> Path:
    """Return the original corpus if it is unchanged, or else unpack the archive's copy.

    The original is preferred because a list of media files may have paths relative to its folder.
    """
    original = Path(manifest["corpus"])
    if original.is_file() and files_digest(original) == manifest["digest"]:
        return original

    def build(folder: Path) -> None:
        with archive.open(CORPUS) as source, (folder / CORPUS).open("wb") as target:
            shutil.copyfileobj(source, target)

    key = value_digest(manifest["digest"])
    return cached("datasets", key, f"unpacking {path}", build, lambda folder: folder / CORPUS)


def _open_archive(path: Path, settings: Settings, processor: Processor) -> DatasetSpec:
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = parse_versioned(archive.read(MANIFEST), path, FORMAT, VERSION)
            corpus = _find_corpus(archive, manifest, path)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError) as error:
        raise UserError(
            f"{path} is damaged or not a dataset ({first_line(error)}). Run preprocess again."
        ) from None
    stored, requested = manifest["flags"]["data_processor"], settings.data_processor
    dataloaders = {_SHARED_DATALOADER.get(name, name) for name in (stored, requested)}
    if settings.is_set("data_processor") and len(dataloaders) > 1:
        raise UserError(
            f"{path} was made for {stored}, and {settings.describe('data_processor')} is "
            f"{requested}. Give --data_processor {stored}, or preprocess the corpus again."
        )
    if manifest["tokenizers"] not in ([], _tokenizer_digests(processor)):
        raise UserError(
            f"{path} was made with another tokenizer. Give the vocabulary and the tokenizer flags "
            "that it was made with, or preprocess the corpus again."
        )
    flags = {
        name: value
        for name, value in manifest["flags"].items()
        if not (name in _MASKING and settings.is_set(name))  # masks are drawn during training
    }
    settings = settings.with_overrides(flags)
    entry = _corpus_entry(corpus, settings, processor)
    return DatasetSpec(entry, settings, manifest.get("data_version", 1))


def _open_pickles(path: Path, settings: Settings, processor: Processor) -> DatasetSpec:
    data_processor = settings.data_processor

    def build(folder: Path) -> None:
        summary = pickled_dataset.convert_dataset(
            path, data_processor, processor, folder / EXAMPLES
        )
        write_versioned(folder / MANIFEST, FORMAT, VERSION, summary)

    def read(folder: Path) -> DatasetSpec:
        summary = read_versioned(folder / MANIFEST, FORMAT, VERSION)
        lengths = {key: summary[key] for key in summary.keys() & {"seq_length", "tgt_seq_length"}}
        is_media = data_processor in pickled_dataset.MEDIA_PROCESSORS
        entry = {"path": str(folder / EXAMPLES), "format": "jsonl" if is_media else "examples"}
        return DatasetSpec(entry, settings.with_overrides(lengths))

    key = value_digest(VERSION, files_digest(path), data_processor, _tokenizer_digests(processor))
    return cached("datasets", key, f"importing {path}", build, read)


def open_dataset(settings: Settings, processor: Processor) -> DatasetSpec:
    """Open `--dataset_path`, whether Pretrainer or TencentPretrain wrote it."""
    path = _require_file(settings.dataset_path, "dataset_path")
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    return (_open_archive if is_zip else _open_pickles)(path, settings, processor)
