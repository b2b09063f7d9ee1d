"""That tool's datasets and dataloaders, for a training loop of one's own."""

from collections.abc import Iterator
from itertools import count
from typing import Any, ClassVar, get_args

import numpy as np

from pretrainer.compat.tencentpretrain import flags, vocabulary
from pretrainer.compat.tencentpretrain.datasets import open_dataset, write_dataset
from pretrainer.compat.tencentpretrain.flags import Processor
from pretrainer.compat.tencentpretrain.runs import media_keys
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.compat.tencentpretrain.tuples import Tuples
from pretrainer.core.errors import UserError
from pretrainer.data.discovery.locate import locate
from pretrainer.data.preprocess.prepare import prepare_corpus
from pretrainer.data.schemas import schema_of
from pretrainer.objectives.common.data_checks import for_corpora, require_examples, review_records
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.training.inputs.processor import with_media
from pretrainer.training.load_config import load_config

_READ = flags.names_of(flags.ExampleFlags, flags.CorpusFlags) + (
    "seed seq_length tgt_seq_length labels_num vqgan_model_path image_height image_width "
    "patch_size channels_num image_preprocess image_tokenizer sampling_rate audio_preprocess "
    "max_audio_frames audio_feature_size specaugment"
)


def _native(args: Any, tokenizer: Any, processor: str) -> Tokenizer:
    target: Any = getattr(args, "tgt_tokenizer", None) if processor == "mt" else None
    if not hasattr(tokenizer, "native"):
        raise UserError("The tokenizer must be one of str2tokenizer's. Build it from there.")
    own, other = tokenizer.native, getattr(target, "native", tokenizer.native)
    same = vocabulary.digest(own) == vocabulary.digest(other)
    return own if same else own.with_target(other.framed())


class Dataset:
    processor: ClassVar[str]

    def __init__(self, args: Any, vocab: Any, tokenizer: Any) -> None:
        self.vocab, self.tokenizer, self._native = (
            vocab,
            tokenizer,
            _native(args, tokenizer, self.processor),
        )
        self._settings = Settings.of(args, _READ.split()).overridden(
            {"data_processor": self.processor}
        )

    def build_and_save(self, workers_num: int = 1) -> None:
        """Every core tokenizes, whatever `workers_num` is."""
        write_dataset(self._settings, self._native)


class Dataloader:
    """Endless, over every `world_size`-th example. An epoch's last batch may be short."""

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
        """An image tokenizer comes from `args.vqgan_model_path`, or else is trained."""
        self.batch_size, self.shuffle = batch_size, shuffle
        self.global_rank, self.world_size, self.local_rank = (
            global_rank or 0,
            world_size,
            local_rank,
        )
        self.tokenizer, self.vocab = args.tokenizer, getattr(args.tokenizer, "vocab", None)
        native = _native(args, args.tokenizer, self.processor)
        given = {"data_processor": self.processor, "dataset_path": str(dataset_path)}
        dataset = open_dataset(Settings.of(args, _READ.split()).overridden(given), native)
        settings = dataset.settings
        keys: dict[str, Any] = {"objective": dataset.objective(), **dataset.data_keys()}
        kind = OBJECTIVES[keys["objective"]["name"]]
        keys |= media_keys(settings, kind, False) | (
            {"objective.caption_rate": 0.0} if self.processor == "dalle" else {}
        )
        config = load_config(keys)
        located, options = (
            locate(config.data.corpora("train")[0], "dataset_path", kind.layout),
            config.objective.options(),
        )
        if kind.modality != "images":
            native.require(kind.special_tokens, config.objective.name)
        native = kind.fitted(options, native)
        native = (
            with_media(native, config, None, [located])
            if schema_of(kind.layout).is_media
            else native
        )
        records, kind = (
            prepare_corpus(located, native, kind.layout).main,
            for_corpora(kind, config.data),
        )
        self._objective = kind(
            kind.resolve(options, [records], ()), native, dataset.seq_len, config.data
        )
        self._source = require_examples(self._objective.source(records), records, dataset.seq_len)
        review_records(self._objective, [records], "training")
        if len(self._source) <= self.global_rank:
            raise UserError(f"{dataset_path} has no example for rank {global_rank}. Add data.")
        self._seed, self._tuples = (
            settings.seed,
            Tuples(settings, vocabulary.pad_id(native), native.medium),
        )

    def _numbered(self, example: Any) -> Any:
        """There, a label is its own class, even if a lower one is missing."""
        names = self._objective.labels
        named = names and all(name.isdecimal() for name in names)
        return example | {"class": int(names[example["class"]])} if named else example

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        size = len(self._source)
        for epoch in count():
            order = (
                np.random.default_rng([self._seed, epoch]).permutation(size)
                if self.shuffle
                else np.arange(size)
            )
            own = order[self.global_rank :: self.world_size].tolist()
            for start in range(0, len(own), self.batch_size):
                examples = [
                    self._objective.example(
                        self._source, x, np.random.default_rng([self._seed, epoch, x])
                    )
                    for x in own[start : start + self.batch_size]
                ]
                yield getattr(self._tuples, self.processor)(list(map(self._numbered, examples)))


def _for_each_processor(base: type) -> dict[str, Any]:
    """BertDataset for bert, ClsMlmDataset for cls_mlm, and so on."""
    return {
        name: type(
            "".join(map(str.capitalize, name.split("_"))) + base.__name__,
            (base,),
            {"processor": name},
        )
        for name in get_args(Processor)
    }


str2dataset, str2dataloader = _for_each_processor(Dataset), _for_each_processor(Dataloader)
globals().update(
    {kind.__name__: kind for kind in (*str2dataset.values(), *str2dataloader.values())}
)
