"""TencentPretrain's dataset and dataloader classes, with one subclass for each data processor."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any, ClassVar, get_args

import numpy as np

from pretrainer.compat.tencentpretrain import flags
from pretrainer.compat.tencentpretrain.formats.dataset_file import open_dataset, write_dataset
from pretrainer.compat.tencentpretrain.model_keys import media_keys
from pretrainer.compat.tencentpretrain.objects.batch_tuples import TupleCollator
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.compat.tencentpretrain.tokenizer_keys import pad_id, tokenizer_digest
from pretrainer.core.errors import UserError
from pretrainer.data.discovery.locate import locate
from pretrainer.data.preprocess.prepare import prepare_corpus
from pretrainer.data.schemas import schema_of
from pretrainer.objectives.common.data_checks import (
    check_datasets,
    objective_class_for,
    require_examples,
)
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.tokenization.processor import Processor
from pretrainer.training.inputs.processor import with_media
from pretrainer.training.load_config import load_config

_FLAGS = flags.flag_names(flags.DatasetFlags, flags.CorpusFlags) + (
    "seed seq_length tgt_seq_length labels_num vqgan_model_path image_height image_width "
    "patch_size channels_num image_preprocess image_tokenizer sampling_rate audio_preprocess "
    "max_audio_frames audio_feature_size specaugment"
)


def _native_processor(args: Any, tokenizer: Any, data_processor: str) -> Processor:
    """Return a `Processor` for a `str2tokenizer` object, with any target tokenizer in `args`."""
    if not hasattr(tokenizer, "native"):
        raise UserError("The tokenizer must be one of str2tokenizer's. Build it from there.")
    source = target = tokenizer.native
    if not source.size:
        return Processor()
    if data_processor == "mt":
        target = getattr(getattr(args, "tgt_tokenizer", None), "native", source)
    is_shared = target is source or tokenizer_digest(source) == tokenizer_digest(target)
    return Processor(source, None if is_shared else target.with_end_token())


class Dataset:
    """Preprocesses `args.corpus_path` into `args.dataset_path`."""

    processor: ClassVar[str]

    def __init__(self, args: Any, vocab: Any, tokenizer: Any) -> None:
        self.vocab = vocab
        self.tokenizer = tokenizer
        self._native = _native_processor(args, tokenizer, self.processor)
        settings = Settings.from_args(args, _FLAGS.split())
        self._settings = settings.with_overrides({"data_processor": self.processor})

    def build_and_save(self, workers_num: int = 1) -> None:
        """Write the dataset file. Tokenizing uses every core, whatever `workers_num` is."""
        write_dataset(self._settings, self._native)


class Dataloader:
    """Yields batches forever, from every `world_size`-th example. An epoch's last may be short.

    An image tokenizer is loaded from `args.vqgan_model_path`, or else trained on the dataset.
    """

    processor: ClassVar[str]

    def __init__(
        self,
        args: Any,
        dataset_path: Any,
        batch_size: int,
        global_rank: int = 0,
        world_size: int = 1,
        local_rank: int | None = None,
        shuffle: bool = False,
        model_for_dataloader: Any = None,
    ) -> None:
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.global_rank = global_rank or 0
        self.world_size = world_size
        self.local_rank = local_rank
        self.tokenizer = args.tokenizer
        self.vocab = getattr(args.tokenizer, "vocab", None)
        native = _native_processor(args, args.tokenizer, self.processor)
        overrides = {"data_processor": self.processor, "dataset_path": str(dataset_path)}
        settings = Settings.from_args(args, _FLAGS.split()).with_overrides(overrides)
        spec = open_dataset(settings, native)

        keys = spec.config_keys()
        objective = OBJECTIVES[keys["objective"]["name"]]
        keys |= media_keys(spec.settings, objective, pretrained=False)
        if self.processor == "dalle":
            keys["objective.caption_rate"] = 0.0
        config = load_config(keys)
        files = locate(config.data.corpora("train")[0], "dataset_path", objective.layout)
        options = config.objective.options()
        if objective.requirements.modality != "images":
            tokenizer = native.require_text(objective.special_tokens, config.objective.name)
            native = replace(native, tokenizer=objective.adapt_tokenizer(options, tokenizer))
        if schema_of(objective.layout).is_media:
            native = with_media(native, config, Processor(), [files])

        dataset = prepare_corpus(files, native, objective.layout).main
        objective = objective_class_for(objective, config.data)
        options = objective.resolve_options(options, [dataset], ())
        self._objective = objective(options, native, spec.seq_len, config.data)
        self._source = require_examples(self._objective.source(dataset), dataset, spec.seq_len)
        check_datasets(self._objective, [dataset], "training")
        if len(self._source) <= self.global_rank:
            raise UserError(f"{dataset_path} has no example for rank {global_rank}. Add data.")
        self._seed = spec.settings.seed
        collator = TupleCollator(spec.settings, pad_id(native.tokenizer), native)
        self._collate = getattr(collator, self.processor)

    def _example(self, epoch: int, index: int) -> Any:
        rng = np.random.default_rng([self._seed, epoch, index])
        example = self._objective.example(self._source, index, rng)
        labels = self._objective.labels
        if labels and all(label.isdecimal() for label in labels):
            # In TencentPretrain a label is its own class index, even if a lower one never occurs.
            return {**example, "class": int(labels[example["class"]])}
        return example

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        size = len(self._source)
        for epoch in count():
            rng = np.random.default_rng([self._seed, epoch])
            order = rng.permutation(size) if self.shuffle else np.arange(size)
            indices = order[self.global_rank :: self.world_size].tolist()
            for start in range(0, len(indices), self.batch_size):
                batch = indices[start : start + self.batch_size]
                yield self._collate([self._example(epoch, index) for index in batch])


def _make_subclasses(base: type) -> dict[str, Any]:
    """Create a subclass for each processor, such as `BertDataset` and `ClsMlmDataset`."""
    subclasses = {}
    for processor in get_args(flags.ProcessorName):
        name = "".join(map(str.capitalize, processor.split("_"))) + base.__name__
        subclasses[processor] = type(name, (base,), {"processor": processor})
    return subclasses


str2dataset = _make_subclasses(Dataset)
str2dataloader = _make_subclasses(Dataloader)
globals().update({cls.__name__: cls for cls in (*str2dataset.values(), *str2dataloader.values())})
