"""What `--dataset_path` names, as our sections `data` and `objective`.

Ours is a zip archive of the corpus and of the flags that it was preprocessed with. The tokens lie
in the cache, so the file may move to another machine, which then tokenizes it again.
"""

import json
import shutil
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrainer.compat.tencentpretrain import instances, instructions, vocabulary
from pretrainer.compat.tencentpretrain.flags import SpecAugment
from pretrainer.compat.tencentpretrain.importing import files_digest
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.core.errors import UserError, first_line
from pretrainer.core.files import (
    atomic,
    parse_record,
    read_record,
    user_path,
    value_digest,
    write_record,
)
from pretrainer.data.config import Corpus, Reading
from pretrainer.data.discovery.locate import locate
from pretrainer.data.preprocess.prepare import prepare_corpus
from pretrainer.data.schemas import schema_of
from pretrainer.data.store.cache import cached
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.tokenization.tokenizer import Tokenizer

KIND, VERSION = "tencentpretrain-dataset", 1
RECORD, CORPUS, ROWS = "dataset.json", "corpus", "examples.jsonl"
_MASKING = ("whole_word_masking", "span_masking", "span_geo_prob", "span_max_length")
_OPTIONS = (*_MASKING, "short_seq_prob", "full_sentences", "sentence_selection_strategy")
_SAME = {"llm_pretrain": "lm", "albert": "bert"}  # these share a dataloader


def objective_of(processor: str) -> str:
    return "lm" if processor.startswith("llm_") else processor


@dataclass(frozen=True)
class Dataset:
    corpus: dict[str, Any]  # an entry of `data.train`
    settings: Settings  # with the flags of its preprocessing
    version: int = Reading().version  # of the data rules under which it was preprocessed

    @property
    def processor(self) -> str:
        return self.settings.data_processor

    @property
    def seq_len(self) -> int:
        """Ours counts no token that is only a target."""
        settings = self.settings
        if self.processor == "gsg" and self.corpus["format"] == "examples":
            return max(settings.seq_length, settings.tgt_seq_length)
        return settings.seq_length - (self.processor in ("llm_sft", "s2t"))

    def data_keys(self) -> dict[str, Any]:
        """TencentPretrain cuts a pair that is too long."""
        keys = {"data.train": [self.corpus], "data.version": self.version}
        is_paired = OBJECTIVES[objective_of(self.processor)].keeps_records_whole
        return keys | ({"data.long_records": "truncate"} if is_paired else {})

    def objective(self) -> dict[str, Any]:
        settings, name = self.settings, objective_of(self.processor)
        takes = OBJECTIVES[name].Options.model_fields
        unused = () if settings.span_masking else ("span_geo_prob", "span_max_length")
        keys = {x: getattr(settings, x) for x in _OPTIONS if x in takes and x not in unused}
        if "label_smoothing" in takes:
            keys["label_smoothing"] = settings.label_smoothing or 0.0
        if "labels_num" in takes and settings.labels_num:
            keys["labels_num"] = settings.labels_num
        if "target_len" in takes:
            keys["target_len"] = settings.tgt_seq_length
        if "crop" in takes:
            steps = settings.image_preprocess
            keys |= {"crop": 0.08 if "crop" in steps else 1.0, "flip": "horizontal_flip" in steps}
        return {"name": name} | keys | (augmentation_keys(settings) if name == "s2t" else {})


def augmentation_keys(settings: Settings) -> dict[str, Any]:
    given = SpecAugment.parse(settings.specaugment, "specaugment.")
    if given.time_warp_W or given.mask_value is not None:
        raise settings.refusal(
            "specaugment",
            "time is not warped here, and the mean fills a mask. Remove time_warp_W and "
            "mask_value.",
        )
    return {
        "frequency_masks": given.freq_mask_N,
        "frequency_mask_bins": given.freq_mask_F,
        "time_masks": given.time_mask_N,
        "time_mask_frames": given.time_mask_T,
        "time_mask_share": given.time_mask_p,
    }


def _entry(path: Path, settings: Settings, tokenizer: Tokenizer) -> dict[str, Any]:
    """Say how a corpus in that tool's layout is read."""
    processor, entry = settings.data_processor, {"path": str(path)}
    layout = OBJECTIVES[objective_of(processor)].layout
    if processor == "llm_sft":
        located = locate(Corpus(path=str(path), format="jsonl"), "--corpus_path")
        key = value_digest(
            VERSION, located.digest, vocabulary.digest(tokenizer), length := settings.seq_length
        )

        def build(folder: Path) -> None:
            instructions.write_examples(located, tokenizer, length, folder / ROWS)

        return {
            "path": cached("datasets", key, f"reading {path}", build, lambda x: str(x / ROWS)),
            "format": "examples",
        }
    if schema_of(layout).is_media:
        return entry | {"format": "tsv"}
    if layout in ("pairs", "labelled"):  # that tool drops a malformed line; we count it too
        return entry | {"format": "tsv", "header": False, "quoting": False, "on_error": "skip"}
    if layout == "documents" and (settings.json_format_corpus or processor == "llm_pretrain"):
        return entry | {"format": "jsonl"}
    return entry | {
        "format": "text",
        "documents": "line" if layout == "documents" else "blank_line",
    }


def _digests(tokenizer: Tokenizer) -> list[str]:
    return [vocabulary.digest(side) for side in (tokenizer, tokenizer.target)]


def _existing(name: str, flag: str) -> Path:
    if not (path := user_path(name)).is_file():
        raise UserError(f"--{flag}: {path} is no file. Check the path.")
    return path


def write_dataset(settings: Settings, tokenizer: Tokenizer) -> tuple[Dataset, dict[str, Any]]:
    """Check the corpus and prepare it. Return it with its counts."""
    path, out = (
        _existing(settings.needed("corpus_path"), "corpus_path"),
        user_path(settings.dataset_path),
    )
    if out.is_dir() or not out.parent.is_dir() or (out.exists() and out.samefile(path)):
        raise UserError(
            f"--dataset_path: cannot write {out}. Name another file, in a folder that exists."
        )
    dataset = Dataset(_entry(path, settings, tokenizer), settings)
    kind = OBJECTIVES[(options := dataset.objective())["name"]]
    located = locate(
        Corpus.parse(dataset.corpus | {"split": "train"}), "--corpus_path", kind.layout
    )
    if kind.modality != "images":
        tokenizer.require(kind.special_tokens, options["name"])
    if schema_of(kind.layout).is_media:
        from pretrainer.data.media.reader import MediaReader

        counts = {"records": sum(1 for _ in MediaReader(located, kind.layout))}
    else:
        located.split = True
        prepared = prepare_corpus(located, tokenizer, kind.layout)
        prepared.announce()
        counts = {key: prepared.summary()[key] for key in ("records", "tokens", "skipped")}
    names = ["data_processor", "json_format_corpus", *(x for x in _OPTIONS if x in options)]
    names += ["seq_length"] * (kind.modality != "images") + ["tgt_seq_length"] * (
        "target_len" in options
    )
    record = {
        "format": f"pretrainer-{KIND}",
        "version": VERSION,
        "flags": {name: getattr(settings, name) for name in names},
        "tokenizers": _digests(tokenizer) * (kind.modality != "images"),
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
        archive.writestr(RECORD, json.dumps(record, indent=2))
        archive.write(path, CORPUS)
    return dataset, {"path": str(out), **counts}


def _corpus(archive: zipfile.ZipFile, record: dict[str, Any], path: Path) -> Path:
    """Prefer the file itself, since a list's paths may start from its folder."""
    if (original := Path(record["corpus"])).is_file() and files_digest(original) == record[
        "digest"
    ]:
        return original

    def build(folder: Path) -> None:
        with archive.open(CORPUS) as source, (folder / CORPUS).open("wb") as target:
            shutil.copyfileobj(source, target)

    return cached(
        "datasets", value_digest(record["digest"]), f"unpacking {path}", build, lambda x: x / CORPUS
    )


def _ours(path: Path, settings: Settings, tokenizer: Tokenizer) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            record = parse_record(archive.read(RECORD), path, KIND, VERSION)
            corpus = _corpus(archive, record, path)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError) as error:
        raise UserError(
            f"{path} is damaged, or no dataset ({first_line(error)}). Preprocess its corpus again."
        ) from None
    made, wanted = record["flags"]["data_processor"], settings.data_processor
    if settings.given("data_processor") and _SAME.get(made, made) != _SAME.get(wanted, wanted):
        raise UserError(
            f"{path} was made for {made}, and {settings.spelt('data_processor')} is {wanted}. Give "
            f"--data_processor {made}, or preprocess the corpus again."
        )
    if record["tokenizers"] not in ([], _digests(tokenizer)):
        raise UserError(
            f"{path} was made with another tokenizer. Give the vocabulary and the tokenizer's "
            "flags of then, or preprocess the corpus again."
        )
    flags = {
        x: value
        for x, value in record["flags"].items()
        if not (x in _MASKING and settings.given(x))
    }
    settings = settings.overridden(flags)
    return Dataset(_entry(corpus, settings, tokenizer), settings, record.get("data_version", 1))


def _theirs(path: Path, settings: Settings, tokenizer: Tokenizer) -> Dataset:
    processor = settings.data_processor

    def build(folder: Path) -> None:
        write_record(
            folder / RECORD,
            KIND,
            VERSION,
            instances.convert(path, processor, tokenizer, folder / ROWS),
        )

    def read(folder: Path) -> Dataset:
        found = read_record(folder / RECORD, KIND, VERSION)
        lengths = {name: found[name] for name in found.keys() & {"seq_length", "tgt_seq_length"}}
        entry = {
            "path": str(folder / ROWS),
            "format": "jsonl" if processor in instances.ON_MEDIA else "examples",
        }
        return Dataset(entry, settings.overridden(lengths))

    key = value_digest(VERSION, files_digest(path), processor, _digests(tokenizer))
    return cached("datasets", key, f"importing {path}", build, read)


def open_dataset(settings: Settings, tokenizer: Tokenizer) -> Dataset:
    path = _existing(settings.dataset_path, "dataset_path")
    with path.open("rb") as file:
        return (_ours if file.read(2) == b"PK" else _theirs)(path, settings, tokenizer)
