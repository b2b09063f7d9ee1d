"""Finds a stored model, and reads its architecture, processor and training metadata."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.core.errors import UserError
from pretrainer.core.files import file_digest, read_json, read_versioned
from pretrainer.core.hub import public_model_name
from pretrainer.core.objects import entry_key, is_reference, object_folder
from pretrainer.core.run_files import OBJECTS
from pretrainer.core.text_files import require_no_bom
from pretrainer.media.config import FRAMES_PER_SECOND, STRIDE
from pretrainer.model_io.generation_config import GenerationDefaults, read_generation_config
from pretrainer.model_io.inherited_files import Inheritance
from pretrainer.model_io.load.locate import (
    base_model_of,
    fetch_model,
    local_checkpoint,
    register_remote_code,
    resolve_run,
)
from pretrainer.model_io.load.processor import with_preprocessing
from pretrainer.model_io.load.remote_code import resolve_remote_code
from pretrainer.model_io.mapping.hf_config import from_hf_config, read_config
from pretrainer.model_io.sentence_modules import read_sentence_configs
from pretrainer.model_io.sentence_settings import SentenceSettings, parse_settings
from pretrainer.model_io.training_metadata import (
    METADATA_FILE,
    describe_training,
    exported_step,
    read_metadata,
)
from pretrainer.model_io.weight_reader import FolderWeights
from pretrainer.models.architecture import Architecture, WeightDtype
from pretrainer.models.families import FROM_SCRATCH
from pretrainer.objectives.config import find_objective
from pretrainer.tokenization.load import has_tokenizer, load_tokenizers
from pretrainer.tokenization.lowercase import with_lowercase
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer

ARCHITECTURE_VERSION = 2  # of the config.json of a model that `transformers` has no class for
MAX_DEFAULT_SEQ_LEN = 2048  # caps `seq_len` for a model that does not record its training length
_16_BIT_DTYPES: dict[str, WeightDtype] = {"bfloat16": "bf16", "float16": "fp16"}


@dataclass(frozen=True)
class PretrainedSource:
    """A stored model whose weights have not been read yet."""

    name: str
    folder: Path
    arch: Architecture
    hf_config: dict[str, Any] | None  # None if the weights are stored under their native names
    checked: bool  # whether it is known to give the logits of `transformers`
    training: dict[str, Any] = field(default_factory=dict)  # objective, seq_len, step, tokens
    unmerged: Architecture | None = None  # for a checkpoint: `arch` before LoRA was merged
    trusted: bool = False  # whether the Python code that comes with it may run
    dtype: WeightDtype = "fp32"  # of most of its weights
    _loaded: list[Processor | None] = field(default_factory=list, init=False)  # a cache

    @property
    def public_name(self) -> str:
        """The model's name, without any local path."""
        return public_model_name(self.name)

    @property
    def checkpoint_step(self) -> int | None:
        """The step of the checkpoint that holds the model, or None for a model folder."""
        return self.training["step"] if self.unmerged else None

    @property
    def data_settings(self) -> dict[str, Any]:
        """The `data` keys that the model implies: its task's columns, or the longest audio."""
        objective = find_objective(self.training.get("objective", {}).get("name"))
        if self.arch.modality == "text" and objective and objective.is_task:
            return self.training.get("fields", {})
        seconds = self.arch.max_positions / (FRAMES_PER_SECOND / STRIDE) - 0.01
        bounded = self.arch.embedding.speech and "learned" in self.arch.positions.kinds
        return {"max_seconds": seconds} if bounded and seconds < 60 else {}

    @property
    def derived_metadata(self) -> dict[str, Any]:
        """The training metadata for a model that is derived from this one without training."""
        keys = ("objective", "seq_len", "fields")
        kept = {key: self.training[key] for key in keys if key in self.training}
        return kept | {"base": self.public_name}

    @property
    def seq_len(self) -> int:
        return self.training.get("seq_len") or min(self.arch.max_positions, MAX_DEFAULT_SEQ_LEN)

    @cached_property
    def inheritance(self) -> Inheritance:
        """The configs and files that a model made from this one inherits."""
        if store.is_checkpoint(self.folder):
            return Inheritance.from_checkpoint(self.folder).after_training(self.arch, self.training)
        try:
            processor = self.processor()
        except UserError:  # the user has named another tokenizer, or has seen this error
            processor = None
        return Inheritance.from_folder(self.folder, self.arch, self.hf_config, processor)

    @cached_property
    def sentence_settings(self) -> SentenceSettings | None:
        """How the model embeds a text, or None if it is not an embedding model."""
        if store.is_checkpoint(self.folder):
            files, tokenizer_folder = self.inheritance.sentence_files, self.folder / store.TOKENIZER
        else:
            files, tokenizer_folder = read_sentence_configs(self.folder), self.folder
        if not files:  # Pretrainer 0.1 wrote none for a model without a `transformers` class
            pooling = self.training.get("objective", {}).get("pooling")
            return SentenceSettings(pooling) if pooling else None
        path = tokenizer_folder / "tokenizer_config.json"
        return parse_settings(files, read_json(path) if path.is_file() else {}, self.name)

    @property
    def generation_defaults(self) -> GenerationDefaults:
        if store.is_checkpoint(self.folder):
            return self.inheritance.generation_defaults
        return GenerationDefaults.parse(read_generation_config(self.folder, self.hf_config or {}))

    def processor(self, trust_remote_code: bool = False) -> Processor | None:
        """Load the model's processor on first use. Return None if its tokenizer is missing."""
        if not self._loaded:
            self._loaded.append(self._load_processor(trust_remote_code))
        return self._loaded[0]

    def _load_processor(self, trust_remote_code: bool) -> Processor | None:
        if store.is_checkpoint(self.folder):
            return Processor.read(self.folder / store.TOKENIZER)
        if not self.arch.vocab_size:
            processor = Processor()
        elif has_tokenizer(self.folder):
            processor = load_tokenizers(str(self.folder), trust_remote_code or self.trusted)
            if self.sentence_settings and self.sentence_settings.lowercase:
                processor = replace(processor, tokenizer=with_lowercase(processor.input_tokenizer))
        else:
            return None
        processor = with_preprocessing(processor, self.arch, self.folder, self.name)
        start = (self.hf_config or {}).get("decoder_start_token_id")
        if not self.arch.decoder_layers or start is None:
            return processor
        tokenizer = processor.input_tokenizer
        if [start] != tokenizer.decoder_start_ids[:1]:
            tokenizer = tokenizer.with_settings(decoder_start_token=tokenizer.id_to_token(start))
        return replace(processor, tokenizer=tokenizer)

    def require_processor(self, tokenizer_name: str | None = None) -> Processor:
        """Return the model's processor, with another tokenizer if `tokenizer_name` is given.

        Raise if the tokenizer is missing, or too big for the model.
        """
        if tokenizer_name:
            processor = load_tokenizers(resolve_run(tokenizer_name), self.trusted)
            if not store.is_checkpoint(self.folder):
                processor = with_preprocessing(processor, self.arch, self.folder, self.name)
        elif stored := self.processor():
            processor = stored
        else:
            raise UserError(
                f"{self.name} has no tokenizer. Give it one with `pretrainer export --tokenizer`."
            )
        if processor.vocab_size > self.arch.vocab_size:
            raise UserError(
                f"The vocabulary in {self.name} has {processor.vocab_size:,} tokens, but the model "
                f"has {self.arch.vocab_size:,} rows. Restore the tokenizer that it was trained "
                "with."
            )
        return processor

    def require_tokenizer(self) -> Tokenizer:
        """Return the model's tokenizer. Raise if the model reads no text."""
        if tokenizer := self.require_processor().tokenizer:
            return tokenizer
        raise UserError(f"{self.name} reads no text, so it has no vocabulary. Name another model.")


def _object_copy(reference: str, folder: Path) -> str | None:
    """Return the run's copy of a model object, or else the cache's.

    `folder` is the run or one of its checkpoints.
    """
    run = folder.absolute().parents[1] if store.is_checkpoint(folder) else folder.absolute()
    if (copy := run / OBJECTS / entry_key(reference)).is_dir():
        return str(copy)
    with suppress(UserError):
        return str(object_folder(reference))
    return None


def find_base_model(source: PretrainedSource) -> str | None:
    """Return the base model of the run that holds `source`, or None if that is unknown or gone.

    If the base is another run that has trained on since, return its weights at the step that was
    used.
    """
    runs = [
        folder for folder in (source.folder, source.folder.parent) if (folder / store.RUN).is_file()
    ]
    if not runs or not (base := base_model_of(runs[0])):
        return None
    if is_reference(base):
        return _object_copy(base, runs[0])
    step = store.read_run_json(runs[0]).get("base_step")
    base_run = Path(base).parent if Path(base).name == "model" else Path(base)
    if not step or store.is_checkpoint(base_run) or not (base_run / store.RUN).is_file():
        return base
    for folder in (base_run / "model", base_run / f"model-step-{step}"):
        if exported_step(folder, "step") == step:
            return str(folder)
    checkpoints = store.Checkpoints(base_run)
    return str(checkpoints.path(step)) if step in checkpoints.steps() else None


def _from_checkpoint(name: str, folder: Path) -> PretrainedSource:
    run = store.read_run_json(folder)
    state = read_versioned(folder / store.STATE, "state", store.VERSION)
    training = describe_training(run, state["step"], state["tokens"])
    arch = Architecture.parse(run["architecture"])
    dtype = "fp32" if arch.finetuning.lora else arch.frozen_dtype  # adapters are merged in fp32
    return PretrainedSource(name, folder, arch.merged, None, True, training, arch, dtype=dtype)


def _main_dtype(weights: FolderWeights | None, config: dict[str, Any]) -> WeightDtype:
    """Return the dtype of most of the weights or, without them, the one that the config states."""
    stated = config.get("dtype") or config.get("torch_dtype")
    return _16_BIT_DTYPES.get(weights.main_dtype if weights else str(stated), "fp32")


def find_model(
    name: str,
    weights: bool = True,
    trust_remote_code: bool = False,
    implementation: str = "auto",
    verified_step: int | None = None,
) -> PretrainedSource:
    """Open a run, checkpoint, model folder or Hub model, without loading its weights.

    If `weights` is false, the weight files are neither downloaded nor listed. `verified_step` is
    the `checkpoint_step` that another rank has found and verified, so that this one need not read
    the whole checkpoint.
    """
    if trust_remote_code:
        register_remote_code(name)
    verified = None if verified_step is None else local_checkpoint(name, verified_step)
    folder = verified or fetch_model(name, False, False)
    if store.is_checkpoint(folder):
        return replace(_from_checkpoint(name, folder), trusted=trust_remote_code)
    config_path = folder / "config.json"
    metadata = read_metadata(folder) if (folder / METADATA_FILE).exists() else {}
    config = read_config(folder)
    training = metadata.get("training", {})
    if not trust_remote_code:
        resolve_remote_code(config, folder, name, False)  # before gigabytes are fetched
    folder = fetch_model(name, True, False) if weights else folder
    if config.get("format") == "pretrainer-architecture":
        fields = read_versioned(config_path, "architecture", ARCHITECTURE_VERSION).get(
            "architecture", {}
        )
        arch = Architecture.parse(fields, f"{config_path}: ")
        dtype = _main_dtype(FolderWeights(folder, name) if weights else None, config)
        return PretrainedSource(
            name, folder, arch, None, True, training, trusted=trust_remote_code, dtype=dtype
        )
    require_no_bom(config_path)
    stored = FolderWeights(folder, name) if weights else None
    arch = from_hf_config(config, list(stored or ()), str(config_path), implementation)
    arch = arch.with_settings(first_new_token=metadata.get("first_new_token"))
    if training.get("objective", {}).get("pooling"):  # tied embeddings only look like a head
        arch = arch.with_settings(targets=())
    if not arch.hf_model and not arch.head.tied:
        # Training undoes this if the embeddings turn out to have the usual, smaller scale.
        arch = arch.with_settings(**FROM_SCRATCH[arch.family])
    checked = bool(arch.hf_model) or metadata.get("config_sha256") == file_digest(config_path)
    return PretrainedSource(
        name,
        folder,
        arch,
        config,
        checked,
        training,
        trusted=trust_remote_code,
        dtype=_main_dtype(stored, config),
    )
